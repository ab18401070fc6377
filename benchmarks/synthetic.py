"""Made-up datasets for the loader's benchmarks, and the loader on them."""

import json
from pathlib import Path

from lbm_jax.data.datasets.formats import read_dataset
from lbm_jax.data.datasets.rlds.metadata import INFO_FILE
from lbm_jax.data.loader import Batches
from lbm_jax.robot.codec import CodecSettings
from lbm_jax.tools.doctor import synthetic as made_up
from lbm_jax.tools.doctor.synthetic import CAMERAS, jpegs, write_dataset, write_mixture

__all__ = ["CAMERAS", "jpegs", "write_dataset", "write_mixture"]

SETTINGS = CodecSettings(horizon=48, image_size=224)
BATCH = 32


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


def open_batches(path: Path) -> Batches:
    return made_up.open_batches(path, SETTINGS, BATCH)
