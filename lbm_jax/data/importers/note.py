"""The note that an import keeps beside its shards: where it came from, and what RLDS has no place for."""

import pydantic

from lbm_jax.files import storage
from lbm_jax.files.documents import Document, load_json
from lbm_jax.files.paths import Location

IMPORT_FILE = "lbm_import.json"


class ImportNote(Document):
    format: str
    origin: str
    images: str
    left_out: tuple[str, ...] = ()
    rate_hz: pydantic.PositiveFloat | None = None
    column_names: dict[str, tuple[str, ...]] = pydantic.Field({})  # By step feature.
    # The steps of each episode, by its id and in the dataset's order. An unfinished import holds the first of them.
    episodes: dict[str, int] = pydantic.Field({})


def read_import_note(folder: Location) -> ImportNote | None:
    """None for a dataset that `lbm data import` did not write."""
    listing = storage.list_folder(folder)
    return load_json(folder / IMPORT_FILE, ImportNote) if listing and IMPORT_FILE in listing.files else None
