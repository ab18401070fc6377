"""Stored images, to and from bytes."""

import io

import numpy as np
from jaxtyping import UInt8
from PIL import Image

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def decode_picture(content: bytes, channels: int = 3) -> UInt8[np.ndarray, "height width channels"]:
    """The bytes decide the format: datasets often declare one and store another."""
    image = Image.open(io.BytesIO(content), formats=("PNG", "JPEG"))
    pixels = np.asarray(image if image.mode == _MODES[channels] else image.convert(_MODES[channels]))
    return pixels.reshape(image.height, image.width, channels)


def encode_png(picture: UInt8[np.ndarray, "height width 3"]) -> bytes:
    content = io.BytesIO()
    Image.fromarray(picture).save(content, "PNG", compress_level=1)
    return content.getvalue()
