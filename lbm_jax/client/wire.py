"""openpi's messages: msgpack, with each NumPy array as a map of its bytes, type and shape."""

from typing import Any

import msgpack
import numpy as np

from lbm_jax.errors import LbmError

MAX_ITEMS = 100_000  # In all the lists and maps of a message. Arrays count as four.

_ARRAY = b"__ndarray__"
_SCALAR = b"__npgeneric__"


def pack(value: Any) -> bytes:
    """Serialises a message, which may hold NumPy arrays."""
    try:
        return msgpack.packb(value, default=_encode)
    except (TypeError, ValueError, OverflowError) as error:
        raise LbmError(f"This cannot be sent: {error}. Give arrays of numbers, text, lists and dictionaries.") from None


def unpack(content: bytes) -> Any:
    """Parses a message, and refuses one that is malformed or has too many items. Its arrays are read-only."""
    items = 0

    def counted(container: Any) -> Any:
        nonlocal items
        if (items := items + 1 + len(container)) > MAX_ITEMS:
            raise ValueError(f"it has more than {MAX_ITEMS:,} items, so send long lists as arrays")
        return _decode(container) if isinstance(container, dict) else container

    try:
        limits = {"max_array_len": MAX_ITEMS, "max_map_len": MAX_ITEMS}
        return msgpack.unpackb(content, object_hook=counted, list_hook=counted, **limits)
    except (ValueError, TypeError, KeyError, OverflowError, SyntaxError, msgpack.UnpackException) as error:
        cause = str(error)[:100] or type(error).__name__
        raise LbmError(f"The message cannot be read ({cause}). Send one msgpack map, as openpi-client does.") from None


def _encode(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in "biufU":
        raise TypeError(f"it holds a {getattr(value, 'dtype', type(value).__name__)}")
    if isinstance(value, np.generic):
        return value.item()
    return {_ARRAY: True, b"data": value.tobytes(), b"dtype": value.dtype.str, b"shape": value.shape}


def _decode(entries: dict[Any, Any]) -> Any:
    if _SCALAR in entries:
        return entries[b"data"]
    if _ARRAY not in entries:
        return entries
    if not isinstance(name := entries[b"dtype"], str) or len(name) > 10 or np.dtype(name).kind not in "biufU":
        raise ValueError(f"an array's type is {name!r:.20}, which is neither numbers nor text")
    return np.frombuffer(entries[b"data"], name).reshape(entries[b"shape"])
