"""The note that a simulated recording keeps beside its shards, saying how it was made."""

from pathlib import Path

from lbm_jax.files.documents import Document, load_json

RECORDING_FILE = "lbm_recording.json"


class Recording(Document):
    embodiment: str
    task: str
    renderer: str
    seed: int


def read_recording(folder: Path) -> Recording | None:
    """None for a dataset that `lbm record` did not write."""
    return load_json(folder / RECORDING_FILE, Recording) if (folder / RECORDING_FILE).exists() else None
