"""Made-up datasets for the loader's benchmarks, and the loader on them."""

import json
from pathlib import Path

import numpy as np
import yaml
from PIL import Image

from lbm_jax.data.datasets.base import Feature
from lbm_jax.data.datasets.formats import read_dataset
from lbm_jax.data.datasets.images import encode_jpeg
from lbm_jax.data.datasets.rlds.metadata import INFO_FILE
from lbm_jax.data.datasets.rlds.writer import DatasetWriter
from lbm_jax.data.fitting import fit_codec
from lbm_jax.data.loader import Batches
from lbm_jax.data.mixture import open_mixture
from lbm_jax.robot.codec import CodecSettings

SETTINGS = CodecSettings(horizon=48, image_size=224)
BATCH = 32
CAMERAS = ("primary", "wrist")
ROBOT = {
    "name": "arm",
    "rate_hz": 30,
    "cameras": list(CAMERAS),
    "state": [{"name": "hand", "kind": "pose", "rotation": "euler_xyz"}, {"name": "grip", "kind": "vector", "size": 1}],
    "action": [{"name": "hand", "kind": "delta_pose"}, {"name": "grip", "kind": "gripper", "open": 1, "closed": 0}],
}


def jpegs(count: int) -> list[bytes]:
    """256 pixels a side, with detail at every scale. They take about 20 kB each, as photographs do."""
    rng = np.random.default_rng(0)

    def layer(side: int, channels: int) -> np.ndarray:
        coarse = np.broadcast_to(rng.integers(256, size=(side, side, channels), dtype=np.uint8), (side, side, 3))
        return np.asarray(Image.fromarray(coarse).resize((256, 256), Image.Resampling.BICUBIC))

    mixed = (0.6 * layer(6, 3) + 0.3 * layer(32, 1) + 0.1 * layer(128, 1) for _ in range(count))
    return [encode_jpeg(image.astype(np.uint8), 90) for image in mixed]


def write_dataset(folder: Path, episodes: int, steps: int, per_shard: int, cameras: tuple[str, ...] = CAMERAS) -> None:
    rng, pool = np.random.default_rng(0), jpegs(256 if cameras else 0)
    vectors = dict.fromkeys(("state", "action"), Feature("tensor", (7,), "float32"))
    features = dict.fromkeys(cameras, Feature("image", (256, 256, 3))) | vectors | {"text": Feature("text")}
    with DatasetWriter(folder, "synthetic", features, {}, episodes_per_shard=per_shard) as writer:
        for number in range(writer.episodes, episodes):
            images = {camera: [pool[each] for each in rng.integers(len(pool), size=steps)] for camera in cameras}
            numbers = {key: rng.normal(size=(steps, 7)) for key in vectors}
            writer.add(images | numbers | {"text": [f"do task {number}"] * steps}, {})


def repeat_dataset(origin: Path, folder: Path, times: int) -> None:
    """Links stand in for copies. The reader treats each as a shard of its own."""
    folder.mkdir(parents=True, exist_ok=True)
    shards, info = read_dataset(origin).split("train").shards * times, json.loads((origin / INFO_FILE).read_text())
    links = {f"synthetic-train.tfrecord-{number:05d}": Path(str(shard.path)) for number, shard in enumerate(shards)}
    for name, target in (links | {"features.json": origin / "features.json"}).items():
        if not (folder / name).exists():
            (folder / name).symlink_to(target.resolve())
    info["splits"][0]["shardLengths"] = [shard.episodes for shard in shards]
    (folder / INFO_FILE).write_text(json.dumps(info))


def write_mixture(folder: Path, dataset: str, cameras: tuple[str, ...] = CAMERAS) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    source = {"embodiment": "robot.yaml", "dataset": dataset, "cameras": dict(zip(cameras, cameras, strict=True))}
    source |= {"state": "state", "action": "action", "language": "text"}
    for name, content in {
        "robot": ROBOT,
        "source": source,
        "mixture": {"sources": [{"source": "source.yaml"}]},
    }.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(content))
    return folder / "mixture.yaml"


def open_batches(path: Path) -> Batches:
    mixture = open_mixture(str(path))
    return Batches(mixture, fit_codec(mixture, SETTINGS), size=BATCH, seed=0)
