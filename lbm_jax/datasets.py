"""The public names for a dataset format or a per-sample transform of your own. docs/extending.md shows their use."""

from lbm_jax.data.datasets.base import Dataset, DatasetFormat, EpisodeColumns, Feature, Shard, Split
from lbm_jax.data.loader import Sample, SampleTransform
from lbm_jax.io.storage import Stamp

__all__ = [
    "Dataset",
    "DatasetFormat",
    "EpisodeColumns",
    "Feature",
    "Sample",
    "SampleTransform",
    "Shard",
    "Split",
    "Stamp",
]
