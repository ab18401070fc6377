"""The format of `sweep.json`."""

from pathlib import Path
from typing import Any

import pydantic

from lbm_jax.files.documents import Document, load_json
from lbm_jax.training.config import TrainConfig

SWEEP_FILE = "sweep.json"


class SweepRecord(Document):
    id: str = ""
    settings: dict[str, Any]
    configs: dict[str, TrainConfig]
    data: dict[str, dict[str, Any]] = pydantic.Field(default={})  # By source.

    @property
    def has_former_recipe(self) -> bool:
        """The releases with `tiny`'s first recipe had no such key."""
        return any("huber" not in each.flow.model_fields_set for each in self.configs.values())


def read_sweep(workdir: Path) -> SweepRecord | None:
    return load_json(workdir / SWEEP_FILE, SweepRecord) if (workdir / SWEEP_FILE).exists() else None
