"""Turn a downloaded body into the picture that is stored."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from PIL import Image

from img2shards.images import measures
from img2shards.images.boxes import blur_boxes, parse_boxes
from img2shards.images.colors import conversion, to_srgb
from img2shards.images.decoding.decoders import allow_pixels, open_image, silence_pillow
from img2shards.images.decoding.jpeg import JpegImage
from img2shards.images.decoding.opened import OpenedImage, Size
from img2shards.images.decoding.signatures import TELLING_BYTES, declared_size, identify
from img2shards.images.encoders import bare_jpeg, encode
from img2shards.images.exif import exif_json, read_orientation, reversed_axes, swap_sides, turn_upright
from img2shards.images.padding import Unpadded, may_be_padded
from img2shards.images.privacy import without_private_metadata
from img2shards.images.rejection import Rejection, oversized
from img2shards.images.resizer import ResizePlan, make_resizer, plan_resize, source_box
from img2shards.options.images import LONGEST_SIDE, ImageOptions
from img2shards.records import Box, Failure, Picture

_LONGEST_INPUT_SIDE = max(LONGEST_SIDE.values())
"""Pillow answers far longer rows with MemoryError, which would pass for a fault of ours."""
_LARGEST_ENLARGEMENT = 180_000_000
_HEADROOM = {"lanczos": 1.5, "cubic": 1.5, "bicubic": 1.5, "area": 2, "linear": 1, "bilinear": 1}
"""How much larger than the result a reduced-size decode must stay, for the filter to remove the moire that it
leaves. The other filters get every pixel."""


def check_size(size: Size, options: ImageOptions) -> None:
    """Raise Rejection for what a size filter turns down."""
    shorter, longer = min(size), max(size)
    if shorter < options.min_image_size:
        raise Rejection("filtered", "image too small")
    if shorter * longer > options.max_image_area:
        raise Rejection("filtered", "image area too large")
    if longer / shorter > options.max_aspect_ratio:
        raise Rejection("filtered", "aspect ratio too large")
    if shorter * longer > options.max_pixels or longer > _LONGEST_INPUT_SIDE:
        raise oversized()


class PixelBudget:
    """Bounds the pixels that threads hold at once. First come, first served, so small images starve no large one."""

    def __init__(self, pixels: int) -> None:
        self._limit = pixels
        self._used = 0
        self._queue: deque[object] = deque()
        self._changed = threading.Condition(threading.Lock())

    @property
    def waiting(self) -> int:
        return len(self._queue)

    @contextmanager
    def hold(self, pixels: int) -> Iterator[None]:
        """Wait for room. An image larger than the whole budget runs alone."""
        with self._changed:
            if self._queue or not self._fits(pixels):
                self._wait(pixels)
            self._used += pixels
        try:
            yield
        finally:
            with self._changed:
                self._used -= pixels
                if self._queue:
                    self._changed.notify_all()

    def _fits(self, pixels: int) -> bool:
        return not self._used or self._used + pixels <= self._limit

    def _wait(self, pixels: int) -> None:
        ticket = object()
        self._queue.append(ticket)
        try:
            self._changed.wait_for(lambda: self._queue[0] is ticket and self._fits(pixels))
        finally:
            self._queue.remove(ticket)
            self._changed.notify_all()


class Pipeline:
    """Safe to share between threads, which together decode at most `pixel_budget` pixels at once."""

    def __init__(self, options: ImageOptions, pixel_budget: int = 200_000_000) -> None:
        self._options = options
        self._budget = PixelBudget(pixel_budget)
        self._resize = make_resizer()
        self._border = options.border_rgb
        allow_pixels(options.max_pixels)
        silence_pillow()

    def process(self, body: bytes, boxes: object = None) -> Picture | Failure:
        """`boxes` is the list's cell as it is. What is not the image's fault, such as MemoryError, is raised."""
        return self._outcome(body, boxes, None)

    def convert(self, stored: bytes, original: Size | None) -> Picture | Failure:
        """Process a shard's image again. Given the size that it was downloaded at, its padding comes off first."""
        return self._outcome(stored, None, original)

    def check_start(self, start: bytes, boxes: object = None) -> Failure | bool:
        """The failure that `process` would give any body that starts so. Otherwise, whether more could show none."""
        if len(start) < TELLING_BYTES:
            return False
        try:
            parse_boxes(boxes)
            if (format := identify(start)) in ("png", "webp"):
                size = declared_size(format, start)
            elif format in ("jpg", "gif", "bmp"):
                size = _size_so_far(start)
            else:
                return True  # The other formats may keep their size anywhere.
            if size:
                check_size(size, self._options)
        except Rejection as rejection:
            return Failure(rejection.reason, rejection.message)
        return size is not None

    def _outcome(self, body: bytes, boxes: object, original: Size | None, *, again: bool = True) -> Picture | Failure:
        try:
            return self._process(body, parse_boxes(boxes), original)
        except Rejection as rejection:
            failure = Failure(rejection.reason, rejection.message)
            # A decoder's own complaint may stand for memory that another thread held, and has given back since.
            again = again and rejection.__cause__ is not None
        return self._outcome(body, boxes, original, again=False) if again else failure

    def _process(self, body: bytes, boxes: Sequence[Box], original: Size | None) -> Picture:
        options = self._options
        if not original and (size := declared_size(identify(body), body)):
            check_size(size, options)
        source = open_image(body)
        if original and may_be_padded(source.size, original):
            source = Unpadded(source, original)
        check_size(source.size, options)
        exif = exif_json(source.exif, keep_private=options.keep_private_exif) if options.extract_exif else None
        pixels = source.size[0] * source.size[1]
        if boxes and options.disable_all_reencoding:
            raise Rejection("invalid_boxes", "boxes cannot be blurred without re-encoding")

        orientation = read_orientation(source.exif) if options.apply_exif_orientation else 1
        plan = plan_resize(source.size, options)
        if options.disable_all_reencoding or (not boxes and orientation == 1 and self._needs_no_change(source, plan)):
            with self._budget.hold(pixels):
                if kept := self._kept(body, source, exif):
                    return kept

        final_pixels = plan.final[0] * plan.final[1]
        if max(plan.final) > LONGEST_SIDE[options.encode_format] or final_pixels > max(pixels, _LARGEST_ENLARGEMENT):
            raise Rejection("too_many_pixels", f"image would be too large to store as {options.encode_format}")
        with self._budget.hold(max(pixels, final_pixels)):
            image = self._render(source, plan, orientation, boxes)
            measured = measures.measure(image) if options.measure else None
            data = encode(image if plan.kept == plan.final else self._pad(image, plan.final), options)
            sizes, sketch = (*swap_sides(plan.final, orientation), *swap_sides(source.size, orientation)), source.sketch
            del source, image  # The decoded pixels must go before the budget is given back.
        return Picture(data, options.encode_format, *sizes, exif, measured, sketch)

    def _kept(self, body: bytes, source: OpenedImage, exif: str | None) -> Picture | None:
        """The picture without encoding it anew, if the options allow that and encoding would put nothing right."""
        options = self._options
        if not (options.disable_all_reencoding or options.skip_reencode):
            bare = (
                isinstance(source, JpegImage)
                and not options.always_reencode
                and bare_jpeg(source, options.encode_quality)
            )
            if not bare:
                return None
            source, body = bare, bare.body
        elif not options.keep_private_exif:
            body = without_private_metadata(body)
        measured = measures.measure_opened(source, upright=options.apply_exif_orientation) if options.measure else None
        whole = source.looks_whole()
        if not (whole or options.disable_all_reencoding):
            return None
        if not (measured or (whole and source.format == "jpg")):  # Only decoding shows that every pixel is there.
            source.decode((1, 1))
        return Picture(body, source.format, *source.size, *source.size, exif, measured, source.sketch)

    def _needs_no_change(self, source: OpenedImage, plan: ResizePlan) -> bool:
        """A reader that ignores profiles and transparency must get the right pixels from the kept bytes."""
        return (
            source.format == self._options.encode_format
            and source.size == plan.scaled == plan.final
            and source.plain
            and conversion(source.profile, "L" if source.gray else "RGB") is None
        )

    def _render(self, source: OpenedImage, plan: ResizePlan, orientation: int, boxes: Sequence[Box]) -> Image.Image:
        """Colours are converted on whichever side of the resize has fewer pixels."""
        options = self._options
        shrinks = max(plan.scaled) < max(source.size)
        interpolation = options.downscale_interpolation if shrinks else options.upscale_interpolation
        at_least = None
        if headroom := _HEADROOM.get(interpolation):
            at_least = int(plan.scaled[0] * headroom), int(plan.scaled[1] * headroom)
        image, factor = source.decode(at_least)
        # A reduced decode rounds its size up, so its last row and column are only partly picture.
        extent = source.size[0] / factor, source.size[1] / factor
        if boxes:
            blur_boxes(image, boxes, extent)
        if not shrinks:
            image = to_srgb(image, source.profile)
        if not extent == plan.scaled == plan.kept:
            region = source_box(plan, extent, reversed_axes(orientation))
            image = self._resize(image, plan.kept, region, interpolation)
        if shrinks:
            image = to_srgb(image, source.profile)
        return turn_upright(image, orientation)

    def _pad(self, image: Image.Image, size: Size) -> Image.Image:
        red, green, blue = self._border
        if image.mode == "L" and red == green == blue:
            canvas = Image.new("L", size, red)
        else:
            canvas = Image.new("RGB", size, self._border)
        canvas.paste(image, ((size[0] - image.width) // 2, (size[1] - image.height) // 2))
        return canvas


def _size_so_far(start: bytes) -> Size | None:
    try:
        return open_image(start).size
    except Rejection:
        return None


def decodes(data: bytes) -> bool:
    """Whether a stored image is whole."""
    try:
        open_image(data).decode((1, 1))
    except Rejection:
        return False
    return True
