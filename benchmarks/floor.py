"""The codec's floor: reduced-size decode, resize, encode and hash in a bare loop, with no network and no checks."""

import hashlib
import io
import time

from cykooz_resizer import CropBox, FilterType, ResizeAlg, ResizeOptions, Resizer
from PIL import Image

_SIZE = 256
_RESIZER, _LANCZOS = Resizer(), ResizeAlg.convolution(FilterType.lanczos3)


def _bordered(image: Image.Image, headroom: float) -> Image.Image:
    factor = _SIZE / max(image.size)
    size = (max(1, round(image.width * factor)), max(1, round(image.height * factor)))
    drafted = image.draft("RGB", (int(size[0] * headroom), int(size[1] * headroom)))
    source = image if image.mode == "RGB" else image.convert("RGB")
    small = Image.new("RGB", size)
    box = CropBox(*drafted[1]) if drafted else None
    _RESIZER.resize_pil(source, small, ResizeOptions(resize_alg=_LANCZOS, crop_box=box))
    canvas = Image.new("RGB", (_SIZE, _SIZE), "white")
    canvas.paste(small, ((_SIZE - size[0]) // 2, (_SIZE - size[1]) // 2))
    return canvas


def floor_milliseconds(bodies: list[bytes], *, resize: bool, rounds: int = 5, headroom: float = 1) -> float:
    """With a `headroom` of 1.5 the decode stays as large as ours does, so that fine patterns leave no moire."""
    times = []
    for _ in range(rounds):
        start = time.process_time()
        for body in bodies:
            hashlib.sha256(body).hexdigest()
            image = Image.open(io.BytesIO(body))
            (_bordered(image, headroom) if resize else image).save(io.BytesIO(), "JPEG", quality=95)
        times.append(time.process_time() - start)
    return sorted(times)[rounds // 2] / len(bodies) * 1000
