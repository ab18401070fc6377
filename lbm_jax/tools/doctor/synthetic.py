"""A made-up dataset of JPEG images, and the loader on it."""

from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from lbm_jax.data.datasets.base import Feature
from lbm_jax.data.datasets.images import encode_jpeg
from lbm_jax.data.datasets.rlds.writer import DatasetWriter
from lbm_jax.data.fitting import fit_codec
from lbm_jax.data.loader import Batches
from lbm_jax.data.mixture import open_mixture
from lbm_jax.io import atomic
from lbm_jax.robot.codec import CodecSettings

CAMERAS = ("primary", "wrist")

_SIDE = 256
_ROBOT = {
    "name": "arm",
    "rate_hz": 30,
    "cameras": list(CAMERAS),
    "state": [{"name": "hand", "kind": "pose", "rotation": "euler_xyz"}, {"name": "grip", "kind": "vector", "size": 1}],
    "action": [{"name": "hand", "kind": "delta_pose"}, {"name": "grip", "kind": "gripper", "open": 1, "closed": 0}],
}


def jpegs(count: int) -> list[bytes]:
    """Returns images of 256 px with detail at every scale. They take about 20 kB each, as photographs do."""
    rng = np.random.default_rng(0)

    def layer(side: int, channels: int) -> UInt8[np.ndarray, "256 256 3"]:
        coarse = np.broadcast_to(rng.integers(256, size=(side, side, channels), dtype=np.uint8), (side, side, 3))
        return np.asarray(Image.fromarray(coarse).resize((_SIDE, _SIDE), Image.Resampling.BICUBIC))

    mixed = (0.6 * layer(6, 3) + 0.3 * layer(32, 1) + 0.1 * layer(128, 1) for _ in range(count))
    return [encode_jpeg(image.astype(np.uint8), 90) for image in mixed]


def write_dataset(folder: Path, episodes: int, steps: int, per_shard: int, cameras: tuple[str, ...] = CAMERAS) -> None:
    """Writes random episodes as RLDS, or those that an interrupted call did not reach."""
    rng = np.random.default_rng(0)
    pool = jpegs(256 if cameras else 0)
    vectors = dict.fromkeys(("state", "action"), Feature("tensor", (7,), "float32"))
    features = dict.fromkeys(cameras, Feature("image", (_SIDE, _SIDE, 3))) | vectors | {"text": Feature("text")}
    with DatasetWriter(folder, "synthetic", features, {}, episodes_per_shard=per_shard) as writer:
        for number in range(writer.episodes, episodes):
            columns: dict[str, Any] = {
                camera: [pool[each] for each in rng.integers(len(pool), size=steps)] for camera in cameras
            }
            columns |= {key: rng.normal(size=(steps, 7)) for key in vectors}
            writer.add(columns | {"text": [f"do task {number}"] * steps}, {})


def write_mixture(folder: Path, dataset: str, cameras: tuple[str, ...] = CAMERAS) -> Path:
    """Writes the robot, the source and the mixture for such a dataset, and returns the mixture's file."""
    source = {"embodiment": "robot.yaml", "dataset": dataset, "cameras": dict(zip(cameras, cameras, strict=True))}
    atomic.write_json(folder / "robot.yaml", _ROBOT)
    atomic.write_json(folder / "source.yaml", source | {"state": "state", "action": "action", "language": "text"})
    atomic.write_json(folder / "mixture.yaml", {"sources": [{"source": "source.yaml"}]})
    return folder / "mixture.yaml"


def open_batches(path: Path, settings: CodecSettings, size: int) -> Batches:
    """Returns the batches of such a mixture."""
    mixture = open_mixture(str(path))
    return Batches(mixture, fit_codec(mixture, settings), size=size, seed=0)
