"""The format of `sweep.json`."""

from pathlib import Path
from typing import Any

import pydantic

from lbm_jax.files.documents import Document, load_json
from lbm_jax.files.upgrades import upgrade_config, upgrade_part
from lbm_jax.training.config import TrainConfig

SWEEP_FILE = "sweep.json"


class SweepRecord(Document):
    id: str = ""
    settings: dict[str, Any]
    configs: dict[str, TrainConfig]
    data: dict[str, dict[str, Any]] = pydantic.Field(default={})  # By source.
    recipes: dict[str, str] = pydantic.Field(default={})  # The built-in config that each stage named.

    @pydantic.field_validator("configs", "data", mode="before")
    @classmethod
    def _upgrade(cls, stored: Any, info: pydantic.ValidationInfo) -> Any:
        if not isinstance(stored, dict):
            return stored
        if info.field_name == "data":
            return {name: upgrade_part(each, "source") for name, each in stored.items()}
        return {name: upgrade_config(each) for name, each in stored.items()}

    def config_of(self, stage: str, recipe: str) -> TrainConfig | None:
        """Returns None if the stage now names another built-in config, all of whose keys then count."""
        began = self.recipes.get(stage)
        return None if recipe and began and recipe != began else self.configs.get(stage)


def read_sweep(workdir: Path) -> SweepRecord | None:
    return load_json(workdir / SWEEP_FILE, SweepRecord) if (workdir / SWEEP_FILE).exists() else None
