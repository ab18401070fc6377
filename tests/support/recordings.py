"""Made-up recordings of numbers alone, with the note that an import leaves."""

import json

import numpy as np

from lbm_jax import EpisodeWriter


def write_numbers(folder, episodes, rate_hz=None, **names):
    with EpisodeWriter(folder) as writer:
        for episode in episodes:
            writer.add(episode)
    columns = {key.replace("state", "observation/state"): each for key, each in names.items()}
    note = {"format": "x", "origin": "x", "images": "png", "rate_hz": rate_hz, "column_names": columns}
    (folder / "lbm_import.json").write_text(json.dumps(note))
    return folder


def wander(rng, columns, steps=60):
    """Smooth paths that differ in every episode."""
    time = np.arange(steps)[:, None, None]
    return np.sin(time * rng.uniform(0.05, 0.3, (columns, 3)) + rng.uniform(0, 7, (columns, 3))).mean(axis=-1)


def trailing(targets):
    return np.vstack([targets[:1], targets[:-1]])
