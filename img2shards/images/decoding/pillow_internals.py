"""The two uses of Pillow that its documentation does not cover. Each has a test that fails if Pillow changes."""

import io

from PIL import Image, PngImagePlugin


def decode_jpeg(data: bytes | bytearray, mode: str, size: tuple[int, int], factor: int) -> Image.Image:
    """Run libjpeg at 1/`factor` size. It raises ValueError if the data is bad, or ends before the last row.

    `Image.open` with `draft` parses every segment in Python first, and refuses files whose metadata is damaged.
    """
    image = Image.new(mode, (-(-size[0] // factor), -(-size[1] // factor)), None)
    # The arguments are the raw mode, the file's colour space, the scale, and a flag for a fast, rough decode.
    # Four-channel files follow Adobe, which stores ink inverted.
    image.frombytes(data, "jpeg", "CMYK;I" if mode == "CMYK" else mode, "", factor, 0)
    return image


def png_low_bytes(body: bytes) -> Image.Image:
    """The low byte of each sample of a 16-bit RGB PNG, which Pillow drops, read by swapping the byte order."""
    image = PngImagePlugin.PngImageFile(io.BytesIO(body))
    image.tile = [tile._replace(args="RGB;16L") for tile in image.tile]
    return image
