"""A dataset format: a folder with one .npz file for each episode, whose arrays all have a row for each step.

In the robot's file:  format: examples/npz_format.py:NpzFormat
"""

import numpy as np

from lbm_jax import datasets


class NpzShard(datasets.Shard):
    def read_episodes(self, split, entry):
        with np.load(self.path, allow_pickle=False) as arrays:
            yield datasets.EpisodeColumns(steps=dict(arrays))


class NpzFormat(datasets.DatasetFormat):
    def open(self, folder):
        paths = sorted(folder.glob("*.npz"))
        shards = []
        for number, path in enumerate(paths):
            stamp = datasets.Stamp(path.stat().st_size, str(path.stat().st_mtime_ns))
            shards.append(NpzShard(path, stamp, split="train", first=number, episodes=1))
        with np.load(paths[0], allow_pickle=False) as arrays:
            features = {key: describe(array) for key, array in arrays.items()}
        return datasets.Dataset(folder, {"train": datasets.Split(folder, tuple(shards), features)})


def describe(array):
    if array.dtype.kind == "U":
        return datasets.Feature("text")
    return datasets.Feature("image" if array.ndim == 4 else "tensor", array.shape[1:], array.dtype.name)
