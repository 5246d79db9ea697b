"""Show stored images: to a person in a report, or to a training loop."""

import functools
import io

from PIL import Image

from img2shards.errors import DamageError
from img2shards.images.colors import to_srgb
from img2shards.images.decoding.decoders import open_image
from img2shards.images.exif import read_orientation, turn_upright
from img2shards.images.pipeline import Pipeline
from img2shards.images.rejection import Rejection
from img2shards.options.images import ImageOptions
from img2shards.records import Picture


def thumbnail(data: bytes, size: int) -> bytes | None:
    """A JPEG whose longer side is at most `size`, or None if the image cannot be decoded."""
    outcome = _thumbnailer(size).process(data)
    return outcome.data if isinstance(outcome, Picture) else None


def open_rgb(data: bytes, *, upright: bool = True) -> Image.Image:
    """The decoded image in sRGB, on white. Only bytes that were stored unchanged can still need turning upright."""
    try:
        source = open_image(data)
        image = to_srgb(source.decode()[0], source.profile)
        image = turn_upright(image, read_orientation(source.exif) if upright else 1)
    except Rejection as rejection:
        try:  # Folders hold files that were kept as they came under laxer rules, and these must still open.
            image = Image.open(io.BytesIO(data), formats=("JPEG", "PNG", "AVIF", "TIFF")).convert("RGB")
        except (OSError, ValueError):
            raise DamageError(f"A stored image cannot be decoded: {rejection.message}.") from None
    # A plugin's image keeps its file and decoder, which a data loader would have to pickle.
    if image.mode != "RGB" or type(image) is not Image.Image:
        image = image.convert("RGB")
    image.info = {}
    return image


@functools.lru_cache(maxsize=4)
def _thumbnailer(size: int) -> Pipeline:
    options = ImageOptions(
        image_size=size,
        resize_mode="keep_ratio_largest",
        resize_only_if_bigger=True,
        encode_quality=80,
        extract_exif=False,
    )
    return Pipeline(options)
