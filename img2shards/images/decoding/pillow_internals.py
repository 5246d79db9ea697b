"""The uses of Pillow that its documentation does not cover. Each has a test that fails if Pillow changes."""

import io

from PIL import Image, PngImagePlugin

_NO_CODE = b"\xff\0"
"""Eight ones in a JPEG's coded data. No Huffman code is all ones, so these can stand in for very few pixels."""
_READ_AHEAD = 8
"""libjpeg wants up to so many bytes of coded data beyond those that it uses."""


def decode_jpeg(data: bytes | bytearray, mode: str, size: tuple[int, int], factor: int) -> Image.Image:
    """Run libjpeg at 1/`factor` size. It raises ValueError if the data is bad, or ends before the last row.

    `Image.open` with `draft` parses every segment in Python first, and refuses files whose metadata is damaged.
    """
    image, arguments = _jpeg_target(mode, size, factor)
    image.frombytes(data, "jpeg", *arguments)
    return image


def decode_whole_jpeg(data: memoryview, mode: str, size: tuple[int, int], factor: int) -> Image.Image:
    """Like `decode_jpeg`, for a file less its end marker. It raises ValueError unless data and pixels end together.

    At an early end marker libjpeg makes up the lost pixels, and Pillow hides its warning. So the data is fed in
    pieces, to see when libjpeg stops asking for more.
    """
    image, arguments = _jpeg_target(mode, size, factor)
    decoder = Image._getdecoder(mode, "jpeg", arguments)
    decoder.setimage(image.im, (0, 0, *image.size))
    used, _ = decoder.decode(data[:-1])
    if used < 0:
        raise ValueError("the coded data is bad, or goes on after the last pixel")
    waiting = bytes(data[used:])
    # After the last scan of a progressive file, libjpeg passes over bytes one by one in search of the end marker.
    # Within a scan, it takes several at a time or none.
    for piece in (_NO_CODE * _READ_AHEAD, b"\0", b"\0", b"\xff\xd9"):
        used, error = decoder.decode(waiting + piece)
        if used < 0 and not error:
            return image
        if used < 0 or (waiting := (waiting + piece)[used:]):
            break
    raise ValueError("the coded data ends before the last pixel")


def _jpeg_target(mode: str, size: tuple[int, int], factor: int) -> tuple[Image.Image, tuple[str, str, int, int]]:
    image = Image.new(mode, (-(-size[0] // factor), -(-size[1] // factor)), None)
    # The arguments are the raw mode, the file's colour space, the scale, and a flag for a fast, rough decode.
    # Four-channel files follow Adobe, which stores ink inverted.
    return image, ("CMYK;I" if mode == "CMYK" else mode, "", factor, 0)


def png_low_bytes(body: bytes) -> Image.Image:
    """The low byte of each sample of a 16-bit RGB PNG, which Pillow drops, read by swapping the byte order."""
    image = PngImagePlugin.PngImageFile(io.BytesIO(body))
    image.tile = [tile._replace(args="RGB;16L") for tile in image.tile]
    return image
