"""An image whose header has been read, whatever its format."""

from abc import ABC, abstractmethod

from PIL import Image

from img2shards.images.decoding.sketch import make_sketch

Size = tuple[int, int]


class OpenedImage(ABC):
    format: str
    size: Size
    """Of the stored pixels, before any rotation."""
    exif: bytes = b""
    """A TIFF structure, without the "Exif" prefix."""
    profile: bytes = b""
    plain: bool
    """One opaque frame of at most 8 bits, gray or RGB: every reader gets the same pixels from it."""
    gray: bool
    sketch = ""
    """It is made whenever pixels are decoded."""

    def decode(self, at_least: Size | None = None) -> tuple[Image.Image, int]:
        """The first frame in mode L, RGB or CMYK, and the factor by which the decoder shrank it. Call it once."""
        image, factor = self._decode(at_least)
        self.sketch = make_sketch(image, self.size)
        return image, factor

    @abstractmethod
    def _decode(self, at_least: Size | None) -> tuple[Image.Image, int]:
        """What `decode` gives."""

    @abstractmethod
    def looks_whole(self) -> bool:
        """The file's structure shows that nothing is cut off. If it does not, only decoding can tell."""
