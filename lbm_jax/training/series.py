"""What runs that follow each other in one process share, so that only the first of a kind traces and compiles."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float

from lbm_jax.training.config import TrainConfig
from lbm_jax.training.preparation import Prepared
from lbm_jax.training.record import MAY_CHANGE
from lbm_jax.training.step import Trainer

_KEPT = 3  # Compiled code takes the devices' memory.


@dataclasses.dataclass
class Series:
    room: Sequence[Float[np.ndarray, " sources"]] = ()  # The probabilities that need most room for pictures.
    _trainers: dict[str, Trainer] = dataclasses.field(default_factory=dict)

    def trainer(self, prepared: Prepared, config: TrainConfig, mesh: Mesh) -> Trainer:
        """It may have been made for other `Dials`."""
        free: Any = dict.fromkeys(MAY_CHANGE - {"steps", "fsdp", "microbatch"} | {"seed"}, True)
        compiled = config.model_dump_json(exclude=free | {"optimizer": {"learning_rate"}})
        partition = prepared.partition
        key = repr((compiled, prepared.manifest.architecture, sorted(partition.fixed), partition.rows, partition.ranks))
        trainer = self._trainers.pop(key, None) or Trainer(prepared.manifest.skeleton(), config, mesh, partition)
        self._trainers = dict(list((self._trainers | {key: trainer}).items())[-_KEPT:])
        return trainer
