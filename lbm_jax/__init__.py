"""A Large Behavior Model in JAX. `__all__`, `lbm_jax.nn` and `lbm_jax.datasets` are the public Python names."""

import importlib
from typing import TYPE_CHECKING, Any

from lbm_jax.errors import LbmError

if TYPE_CHECKING:
    from lbm_jax.api import open_batches, train
    from lbm_jax.client.executor import ChunkExecutor
    from lbm_jax.client.remote import RemotePolicy
    from lbm_jax.data.datasets.episodes import open_dataset
    from lbm_jax.data.datasets.writer import EpisodeWriter
    from lbm_jax.policy.onnx.runtime import OnnxPolicy
    from lbm_jax.policy.policy import Policy
    from lbm_jax.sim.tasks.task import Stage, Task
    from lbm_jax.tools.teleop.rig import Rig
    from lbm_jax.training.config import load_config

__all__ = [
    "ChunkExecutor",
    "EpisodeWriter",
    "LbmError",
    "OnnxPolicy",
    "Policy",
    "RemotePolicy",
    "Rig",
    "Stage",
    "Task",
    "load_config",
    "open_batches",
    "open_dataset",
    "train",
]
__version__ = "0.1.0"

_LAZY = {
    "ChunkExecutor": "lbm_jax.client.executor",
    "EpisodeWriter": "lbm_jax.data.datasets.writer",
    "OnnxPolicy": "lbm_jax.policy.onnx.runtime",
    "Policy": "lbm_jax.policy.policy",
    "RemotePolicy": "lbm_jax.client.remote",
    "Rig": "lbm_jax.tools.teleop.rig",
    "Stage": "lbm_jax.sim.tasks.task",
    "Task": "lbm_jax.sim.tasks.task",
    "load_config": "lbm_jax.training.config",
    "open_batches": "lbm_jax.api",
    "train": "lbm_jax.api",
    "open_dataset": "lbm_jax.data.datasets.episodes",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__
