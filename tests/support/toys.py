"""Two made-up robots that differ in every padded dimension, with random recordings."""

import numpy as np
import yaml

from lbm_jax.data.datasets.base import Feature
from lbm_jax.data.datasets.formats import read_dataset
from lbm_jax.data.datasets.image_reader import read_samples
from lbm_jax.data.datasets.images import encode_png
from lbm_jax.data.datasets.rlds.writer import DatasetWriter
from lbm_jax.data.sources import source as sources
from lbm_jax.robot.embodiment import Embodiment

_HAND = {"name": "hand", "kind": "pose", "frame": "base"}
ARM = {
    "name": "arm",
    "rate_hz": 3,
    "cameras": ["front"],
    "state": [_HAND | {"rotation": "rotvec"}],
    "action": [
        _HAND | {"rotation": "rotvec", "relative_to": "hand"},
        {"name": "grip", "kind": "gripper", "open": 1, "closed": 0},
    ],
}
ROVER = {
    "name": "rover",
    "rate_hz": 30,
    "cameras": ["front", "rear"],
    "state": [_HAND | {"rotation": "euler_xyz"}, {"name": "joints", "kind": "joints", "size": 3}],
    "action": [
        {"name": "wheels", "kind": "velocity", "size": 2},
        _HAND | {"rotation": "euler_xyz", "relative_to": "hand"},
        {"name": "joints", "kind": "joints", "size": 3, "hold": "joints"},
    ],
}
LENGTHS = (7, 12, 3, 9, 10)
SMALL_MODEL = {
    "batch_size": 8,
    "held_out_batches": 1,
    # The parts of the recipe that are slow to compile have tests of their own.
    "optimizer.muon": False,
    "augment.shift": 0.0,
    "augment.repaint": 0.0,
    "model.history": 0,
    "model.history_images": True,
    "model.horizon": 8,
    "model.width": 16,
    "model.depth": 1,
    "model.heads": 2,
    "model.steps_per_token": 2,
    "model.step_width": 8,
    "model.image.size": 16,
    "model.image.channels": 4,
    "model.image.convolutions": 1,
    "model.image.keypoints": 4,
    "model.text.width": 8,
}

# What lbm_450m adds to it.
LARGE_DESIGN = {
    "model.depth": 2,
    "model.history": 1,
    "model.scan": True,
    "model.image.channels": 8,
    "model.image.depth": 2,
    "model.image.heads": 2,
    "model.image.tokens": 2,
    "model.text.token_level": True,
}


def random_episodes(robot, lengths=LENGTHS):
    embodiment, rng = Embodiment.model_validate(robot), np.random.default_rng(0)
    return [
        {
            "observation/state": rng.uniform(-1, 1, (length, embodiment.state_size)).astype(np.float32),
            "action": rng.uniform(-1, 1, (length, embodiment.action_size)).astype(np.float32),
            "words": [f"{robot['name']} task {'é' * number}"] * length,
            **{camera: rng.integers(256, size=(length, 12, 20, 3), dtype=np.uint8) for camera in embodiment.cameras},
        }
        for number, length in enumerate(lengths)
    ]


def open_writer(folder, episode):
    """A writer for episodes like `episode`."""

    def describe(column):
        if isinstance(column, list):
            return Feature("text")
        return Feature("image" if column.ndim == 4 else "tensor", column.shape[1:], column.dtype.name)

    features = {key: describe(column) for key, column in episode.items()}
    return DatasetWriter(folder, "toy", features, {"number": Feature("tensor", (), "int64")}, episodes_per_shard=2)


def add_episode(writer, episode):
    stored = {key: list(map(encode_png, each)) if np.ndim(each) == 4 else each for key, each in episode.items()}
    writer.add(stored, {"number": writer.episodes})


def write_dataset(folder, episodes):
    with open_writer(folder, episodes[0]) as writer:
        for episode in episodes:
            add_episode(writer, episode)
    return folder


def write_yaml(path, content):
    path.write_text(yaml.safe_dump(content, sort_keys=False))
    return path


def write_source(folder, robot, episodes=None, **changes):
    name = robot["name"]
    write_dataset(folder / f"{name} data", episodes or random_episodes(robot))
    write_yaml(folder / f"{name}_robot.yaml", robot)
    source = {
        "embodiment": f"{name}_robot.yaml",
        "dataset": f"./{name} data",
        "cameras": {camera: camera for camera in robot["cameras"]},
        "state": "observation/state",
        "action": "action",
        "language": ["words"],
    }
    return write_yaml(folder / f"{name}.yaml", source | changes)


def open_source(folder, robot=ARM, episodes=None, **changes):
    return sources.open_source(write_source(folder, robot, episodes, **changes))


def change_source(path, access=None, **changes):
    """Opens it again with other keys, on the same data."""
    return sources.open_source(write_yaml(path, yaml.safe_load(path.read_text()) | changes), access)


def images(source, numbers):
    samples = list(read_samples(source.images(np.array(numbers))))
    return {camera: np.array([sample[camera] for sample in samples]) for camera in samples[0]}


def instructions(source, numbers):
    rows = {"": 0}
    chosen = source.instructions(rows).choose(np.array(numbers), np.random.default_rng(0))
    return [list(rows)[row] for row in chosen]


def kept_frames(source, subset="training"):
    return source.selection.frames(subset, np.arange(source.frame_count(subset))).tolist()


def to_array_record(folder, options="group_size:1"):
    """Rewrites a dataset in place."""
    from array_record.python.array_record_module import ArrayRecordWriter

    for shard in read_dataset(folder).split("train").shards:
        writer = ArrayRecordWriter(str(folder / shard.path.name.replace("tfrecord", "array_record")), options)
        for record in shard.records():
            writer.write(record.content)
        writer.close()
        shard.path.unlink()


def write_mixture(folder, weights=(1, 2), **changes):
    sources = [write_source(folder, robot).name for robot in (ARM, ROVER)]
    entries = [{"source": source, "weight": weight} for source, weight in zip(sources, weights, strict=True)]
    return write_yaml(folder / "mixture.yaml", {"sources": entries} | changes)


def flags(overrides):
    return [f"--config.{key}={value}" for key, value in overrides.items()]


def write_robot_file(folder, robot, episodes=None, **changes):
    """One file with the embodiment in it."""
    return write_source(folder, robot, episodes, **({"embodiment": robot} | changes))
