"""Training from Python: the batches of a config, and a whole run."""

import functools
import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from lbm_jax import parallel
from lbm_jax.data.sources.access import Access
from lbm_jax.evaluation.offline.observations import observe
from lbm_jax.io import atomic
from lbm_jax.io.storage import Location, local_path, location
from lbm_jax.model.base import BaseNetwork
from lbm_jax.model.encoders.text_cache import TextTable
from lbm_jax.model.params import Skeleton, Weights
from lbm_jax.policy.bundle import Bundle, save_bundle
from lbm_jax.robot.batch import Batch, Text
from lbm_jax.runtime import cpu
from lbm_jax.training import sharding
from lbm_jax.training import train as training
from lbm_jax.training.config import TrainConfig
from lbm_jax.training.preparation import prepare


class Example(NamedTuple):
    """One row of a batch, in the robot's own terms."""

    embodiment: str
    observation: dict[str, Any]  # As `Policy.infer` takes it.
    actions: Float[np.ndarray, "steps action"]  # The recorded action chunk, up to the episode's end.
    origin: dict[str, str | int]  # Its source, episode and frame.


class TrainingData(Sequence[Batch]):
    """The batch of each step of a run, and the network that fits them. Get one from `open_batches`.

    A batch is normalised and padded. Image augmentation and noise come later, within the train step.
    """

    def __init__(self, config: TrainConfig, access: Access) -> None:
        self.config = config
        self.mesh = sharding.make_mesh(config.fsdp, config.batch_size)
        with parallel.without_main_script():
            self._prepared = prepare(config, access, self.mesh, None, None)

    def __len__(self) -> int:
        return self.config.steps

    def __getitem__(self, step: Any) -> Any:
        """Returns the batch that `train` learns from at this step, counted from 0."""
        if isinstance(step, slice):
            return [self[each] for each in range(len(self))[step]]
        if not -len(self) <= operator.index(step) < len(self):
            raise IndexError(f"The config has {len(self)} steps, so there is no step {step}.")
        return self._prepared.batches.training(step % len(self))

    @property
    def instructions(self) -> list[str]:
        """The texts that `batch.instruction` counts through. The first is empty."""
        return self._prepared.batches.instructions

    @functools.cached_property
    def skeleton(self) -> Skeleton[BaseNetwork]:
        """The config's network without weights, sized for these robots. `skeleton.bind(weights)` gives the module."""
        return self._prepared.manifest.skeleton()

    def text(self, batch: Batch) -> Text:
        """Returns the frozen text encoder's tokens for the batch's instructions."""
        return self._text_table.lookup(batch.instruction)

    def example(self, batch: Batch, row: int) -> Example:
        """Returns one row of a batch as the robot saw and did it."""
        source = self._prepared.mixture.sources[batch.source[row]]
        name = source.embodiment.name
        codec = self._prepared.codec
        frame = int(batch.frame[row])
        _, actions, recorded = source.chunks(np.array([frame]), codec.steps(name))
        prompt = self.instructions[batch.instruction[row]]
        observation = observe(source, frame, codec.history_steps(name)) | {"prompt": prompt}
        return Example(name, observation, actions[0][recorded[0]], source.name_frame(frame))

    def initial_weights(self) -> Weights:
        """Returns the weights that `train` starts from: random ones, and those of any pretrained image encoder."""
        image = self._prepared.manifest.image_encoder
        pretrained = image.initial_weights(self.config.model) if image else {}
        key = jax.random.split(jax.random.key(self.config.seed))[0]
        return jax.jit(self.skeleton.initial_weights)(key) | pretrained

    def save_policy(self, weights: Weights, folder: str | os.PathLike[str], step: int | None = None) -> Path:
        """Writes these weights into a new folder that `Policy.load` and `lbm eval` take, and returns it."""
        out = atomic.new_folder(local_path(folder))
        manifest = self._prepared.manifest.model_copy(update={"step": len(self) if step is None else int(step)})
        with atomic.creating_folder(out, alone=True) as scratch:
            save_bundle(scratch, Bundle(manifest, self._prepared.codec, sharding.to_host(jax.device_put(weights))))
        return out

    @functools.cached_property
    def _text_table(self) -> TextTable:
        return TextTable.cached(self._prepared.encoder, self.instructions)


def open_batches(
    config: TrainConfig, *, data_root: str | os.PathLike[str] | None = None, partial: bool = False
) -> TrainingData:
    """Opens the config's mixture, and returns its batches by step.

    `data_root` holds the datasets that built-in sources name. `partial` accepts an unfinished download.
    """
    return TrainingData(config, _access(data_root, partial))


def train(
    config: TrainConfig,
    workdir: str | os.PathLike[str],
    *,
    data_root: str | os.PathLike[str] | None = None,
    partial: bool = False,
    allow_changes: bool = False,
) -> Location:
    """Does what `lbm train` does: starts the run in `workdir`, or resumes it. Returns the policy's folder.

    The keywords are that command's flags.
    """
    cpu.keep_freed_memory(config.model.image.size)
    with parallel.without_main_script():
        return training.train(config, location(workdir), _access(data_root, partial), allow_changes=allow_changes)


def _access(data_root: str | os.PathLike[str] | None, partial: bool) -> Access:
    return Access(location(data_root) if data_root else None, partial=partial)
