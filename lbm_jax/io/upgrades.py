"""Brings what an earlier release stored up to today's keys, so that it behaves as it did.

A default is what new work gets, and it may improve. Stored work has each key, or takes it from here.
"""

import copy
import re
from typing import Any

# A new key gets a line here, with the value that behaves as the code did before the key existed.
# `model.` and `codec.` are in policies and runs, `source.` is a key of a source's file, and the rest is a run's config.
ADDED_KEYS: dict[str, Any] = {
    "sample_transform": "",
    "frame_cache_gb": 8.0,
    "feature_cache_gb": 0.0,
    "block_frames": 1,
    "save_minutes": 0.0,
    "optimizer.rules": (),
    "optimizer.base_width": 0,
    "optimizer.freeze_encoder": False,
    "augment.repaint": 0.0,
    "model.network": "",
    "model.image.skip": 0,
    "model.objective": "",
    "model.widen": False,
    "model.history_images": True,
    "model.history_velocity": False,
    "model.image.pretrained": True,
    "model.text.fold_case": False,
    "codec.history_images": True,
    "codec.normalisation": "percentiles",
    "codec.padded_columns": 0,
    # A resume keeps the stored value of these, unless the user's own file states another.
    "source.held_out": 0.05,
    "source.keep_wild_values": True,
    "source.group_duplicates": False,
    "source.mask_black": False,
    "source.trim_non_finite": False,
}

# Keys that nothing reads any more. They are dropped from what is stored.
REMOVED_KEYS: tuple[str, ...] = ("clip_rare_moves", "codec.fast_resize")

SOURCE_KEYS = tuple(key.removeprefix("source.") for key in ADDED_KEYS if key.startswith("source."))


# The layers of a transformer block, from their names in version 1 of policies and checkpoints to today's.
_RENAMED_LAYERS = {
    "attend": "qkv",
    "remember": "context_kv",
    "merge": "attention_out",
    "expand": "mlp_in",
    "contract": "mlp_out",
}
_BLOCK_LAYER = re.compile(r"^((?:dit/blocks|vit/transformer/layers)/)(\w+)")


def upgrade_path(path: str) -> str:
    """Returns the current path of a stored weight."""
    return _BLOCK_LAYER.sub(lambda found: found[1] + _RENAMED_LAYERS.get(found[2], found[2]), path)


def released_path(path: str) -> str:
    """Returns the path that a weight had in version 1."""
    earlier = {new: old for old, new in _RENAMED_LAYERS.items()}
    return _BLOCK_LAYER.sub(lambda found: found[1] + earlier.get(found[2], found[2]), path)


def upgrade_config(stored: Any) -> Any:
    """Upgrades a run's config, or the whole record that holds it."""
    return _upgrade(stored, "", skipping=("codec.", "source."))


def upgrade_part(stored: Any, part: str) -> Any:
    """Upgrades a stored `model`, `codec` or `source`."""
    return _upgrade(stored, f"{part}.")


def _upgrade(stored: Any, prefix: str, skipping: tuple[str, ...] = ()) -> Any:
    """Adds the missing keys under `prefix`, and drops the removed ones.

    Anything but plain JSON is left as it is, for the schema to accept or refuse.
    """
    if not isinstance(stored, dict):
        return stored
    upgraded = copy.copy(stored)
    for key in (*ADDED_KEYS, *REMOVED_KEYS):
        if not key.startswith(prefix) or key.startswith(skipping):
            continue
        *groups, leaf = key.removeprefix(prefix).split(".")
        values = upgraded
        for group in groups:
            if not isinstance(values.get(group, {}), dict):
                break
            values[group] = dict(values.get(group, {}))
            values = values[group]
        else:
            if key in ADDED_KEYS:
                values.setdefault(leaf, ADDED_KEYS[key])
            else:
                values.pop(leaf, None)
    return upgraded
