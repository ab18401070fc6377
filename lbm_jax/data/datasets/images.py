"""Encodes, decodes and shrinks stored images."""

import contextlib
import io
import math
import struct

import numpy as np
import simplejpeg
from jaxtyping import Shaped, UInt8
from PIL import Image

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_PLAIN_RGB = bytes([8, 2, 0, 0, 0])  # The end of the header: eight bits, RGB, and not interlaced.
_HDR_RGB = bytes([16, 2])
_MAX_QUICK_PIXELS = 2**26  # Larger images go to Pillow, which has a limit.
_LOSSLESS_SIDE = 128


def is_jpeg(content: bytes) -> bool:
    """Tells whether the bytes start as a JPEG. Datasets often declare one format and store another."""
    return content.startswith(b"\xff\xd8")


def decode_image(content: bytes, channels: int = 3) -> UInt8[np.ndarray, "height width channels"]:
    """Decodes a PNG or JPEG into 8-bit pixels. Raises OSError if it is neither."""
    if channels == 3 and is_jpeg(content):  # Pillow gives the same pixels, in nearly twice the time.
        with contextlib.suppress(ValueError):
            if math.prod(simplejpeg.decode_jpeg_header(content)[:2]) <= _MAX_QUICK_PIXELS:
                return simplejpeg.decode_jpeg(content)
    if channels == 3 and content.startswith(_PNG) and content[24:29] == _PLAIN_RGB:
        with contextlib.suppress(ValueError, struct.error):
            return _decode_plain_png(content)
    try:
        image = Image.open(io.BytesIO(content), formats=("PNG", "JPEG"))
        pixels = np.asarray(image if image.mode == _MODES[channels] else image.convert(_MODES[channels]))
    except (Image.DecompressionBombError, SyntaxError, ValueError) as error:
        raise OSError(error) from None
    return pixels.reshape(image.height, image.width, channels)


def decode_camera_image(content: bytes) -> Shaped[np.ndarray, "height width 3"]:
    """Returns RGB pixels: uint16 for a PNG of 16-bit colour, which Pillow would cut to 8 bits, and otherwise uint8."""
    if not (content.startswith(_PNG) and content[24:26] == _HDR_RGB):
        return decode_image(content)
    import imagecodecs

    if math.prod(struct.unpack_from(">II", content, len(_PNG))) > _MAX_QUICK_PIXELS:
        raise OSError("the image is too large")
    try:
        return np.asarray(imagecodecs.png_decode(content))[..., :3]
    except imagecodecs.PngError as error:
        raise OSError(error) from None


def _decode_plain_png(content: bytes) -> UInt8[np.ndarray, "height width 3"]:
    """Decodes an 8-bit RGB PNG without Pillow's `open`, which takes longer than decoding a small image."""
    (width, height) = struct.unpack_from(">II", content, len(_PNG))
    place = 8
    parts = []
    while place < len(content):
        length, kind = struct.unpack_from(">I4s", content, place)
        if kind == b"IDAT":
            parts.append(content[place + 8 : place + 8 + length])
        place += length + 12
    if not 0 < width * height <= _MAX_QUICK_PIXELS:
        raise ValueError("left to Pillow's own checks")
    pixels = Image.frombytes("RGB", (width, height), b"".join(parts), "zip", "RGB").tobytes()
    return np.frombuffer(pixels, np.uint8).reshape(height, width, 3)


def decode_stored_image(content: bytes, channels: int, dtype: str) -> Shaped[np.ndarray, "height width channels"]:
    """Decodes any TFDS image. TFDS keeps the four bytes of a float32 depth in the four channels of a PNG."""
    if dtype == "float32":
        return decode_image(content, 4).view(np.float32)
    if dtype == "uint16" and channels == 3:
        return decode_camera_image(content)
    if dtype == "uint16":
        return np.asarray(Image.open(io.BytesIO(content), formats=("PNG",)), np.uint16)[..., None]
    return decode_image(content, channels)


def channels_last(image: Shaped[np.ndarray, "_ _ _"]) -> Shaped[np.ndarray, "height width 3"]:
    """Returns the image as `[height, width, 3]`, transposing it if its channels come first."""
    return image if image.shape[-1] == 3 else image.transpose(1, 2, 0)


def shrunk_size(height: int, width: int, size: int) -> tuple[int, int]:
    """Returns the height and width with the shorter side at most `size`, and the same proportions."""
    scale = min(1, size / min(height, width))
    return round(height * scale), round(width * scale)


def shrink(image: UInt8[np.ndarray, "height width 3"], size: int) -> UInt8[np.ndarray, "rows columns 3"]:
    """Scales the shorter side down to `size`. An image that is small enough is returned itself."""
    height, width = shrunk_size(image.shape[0], image.shape[1], size)
    if image.shape[:2] == (height, width):
        return image
    if image.dtype == np.uint16:  # Pillow has 16 bits only for one channel.
        channels = (Image.fromarray(image[..., each].astype(np.float32)) for each in range(3))
        resized = np.stack(
            [np.asarray(each.resize((width, height), Image.Resampling.LANCZOS)) for each in channels], axis=-1
        )
        return resized.round().clip(0, 2**16 - 1).astype(np.uint16)
    return np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.LANCZOS))


def encode_png(image: UInt8[np.ndarray, "height width 3"]) -> bytes:
    """Encodes an 8-bit or 16-bit image as PNG, with the fastest compression."""
    if image.dtype == np.uint16:
        import imagecodecs

        return bytes(imagecodecs.png_encode(np.ascontiguousarray(image), level=1))
    content = io.BytesIO()
    Image.fromarray(image).save(content, "PNG", compress_level=1)
    return content.getvalue()


def encode_jpeg(image: UInt8[np.ndarray, "height width 3"], quality: int = 95) -> bytes:
    """Encodes an image as JPEG."""
    content = io.BytesIO()
    Image.fromarray(image).save(content, "JPEG", quality=quality)
    return content.getvalue()


def encode_quickly(image: UInt8[np.ndarray, "height width 3"]) -> bytes:
    """Encodes a small image as PNG, and a larger one as JPEG, since its PNG would take too much of a robot's step."""
    return encode_png(image) if max(image.shape) <= _LOSSLESS_SIDE else encode_jpeg(image)
