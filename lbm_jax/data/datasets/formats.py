"""Opens a dataset in whichever format it has."""

import dataclasses
import os

from lbm_jax.data.datasets.base import Dataset, DatasetFormat
from lbm_jax.errors import LbmError
from lbm_jax.io import huggingface, plugins, storage
from lbm_jax.io.storage import Location

_HUB = "hf://datasets/"


def dataset_location(text: str | os.PathLike[str], where: str = "") -> Location:
    """Returns a dataset's folder. A dataset on the Hugging Face hub is downloaded into the hub's cache first."""
    if not (text := os.fspath(text)).startswith("hf://"):
        return storage.location(text, where)
    if not text.startswith(_HUB):
        raise LbmError(f"{where}{text} is no dataset of the hub. Give {_HUB}OWNER/NAME, or that with @REVISION.")
    return huggingface.download(text, "dataset")


def read_dataset(path: Location, preferred_version: str | None = None, own_format: str | None = None) -> Dataset:
    """Lists a dataset's splits and features. `own_format` is a user's `FILE.py:CLASS`."""
    if own_format:
        dataset: Dataset = plugins.instantiate("format", own_format, DatasetFormat).open(path)
        code = plugins.code_digest(plugins.find_file("format", own_format))
        splits = {name: dataclasses.replace(each, reader_version=code) for name, each in dataset.splits.items()}
        return dataclasses.replace(dataset, splits=splits)
    # Each format's libraries are slow to import.
    if storage.has_file(path / "meta", "info.json"):
        from lbm_jax.data.datasets.lerobot.dataset import read_lerobot

        return read_lerobot(path)
    from lbm_jax.data.datasets.rlds.metadata import read_rlds

    return read_rlds(path, preferred_version)
