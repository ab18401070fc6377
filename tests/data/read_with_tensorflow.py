"""Saves every step feature as stock TFDS reads it: read_with_tensorflow.py DATASET OUT.npz"""

import sys

import numpy as np
import tensorflow_datasets as tfds


def leaves(tree, prefix=""):
    for name, value in tree.items():
        yield from leaves(value, f"{prefix}{name}/") if isinstance(value, dict) else [(prefix + name, value)]


if __name__ == "__main__":
    in_file_order = tfds.ReadConfig(interleave_cycle_length=1)
    dataset = tfds.builder_from_directory(sys.argv[1]).as_dataset(split="train", read_config=in_file_order)
    arrays = {}
    for number, episode in enumerate(dataset):
        for key, column in leaves(next(episode["steps"].batch(10**6).as_numpy_iterator())):
            arrays[f"{number}:{key}"] = np.array([x.decode() for x in column]) if column.dtype == object else column
    np.savez(sys.argv[2], **arrays)
