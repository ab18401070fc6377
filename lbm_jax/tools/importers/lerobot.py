"""Lists a LeRobot dataset for the import, through the reader that training in place uses."""

import contextlib
import functools
from collections.abc import Collection
from pathlib import Path

import pyarrow.parquet as pq

from lbm_jax.data.datasets.foreign import IncompleteEpisode, reading
from lbm_jax.data.datasets.lerobot.meta import Episode
from lbm_jax.data.datasets.lerobot.reader import Filmed, Reader, list_episodes
from lbm_jax.io import storage
from lbm_jax.tools.importers.origin import Features, Origin, OriginEpisode


def list_lerobot(root: Path, exclude: Collection[str]) -> Origin:
    """Lists a LeRobot dataset's episodes, without the features whose keys are in `exclude`."""
    reader, episodes, missing, column_names = list_episodes(root, exclude)
    return Origin(
        episodes=[
            OriginEpisode(
                str(each.number),
                each.length if reader.is_v3 else _count_rows(each),
                functools.partial(_read, reader, each),
            )
            for each in episodes.values()
        ],
        missing={str(number): file for number, file in sorted(missing.items())},
        left_out=dict(reader.left_out),
        rate_hz=reader.rate_hz,
        column_names=column_names,
    )


def _read(reader: Reader, episode: Episode) -> Features:
    for key, values in reader.read(episode).items():
        yield key, values.frames() if isinstance(values, Filmed) else values


def _count_rows(episode: Episode) -> int:
    """Counts an episode's rows in its table, since v2 metadata may be wrong.

    If the table cannot be read, the metadata's count is returned, and reading the episode reports the error.
    """
    path = next(iter(episode.tables))
    with contextlib.suppress(IncompleteEpisode), reading(path), storage.open_stream(path) as file:
        return pq.read_metadata(file).num_rows or 1
    return max(1, episode.length)
