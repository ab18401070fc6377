"""The training state on disk, through Orbax, which renames a checkpoint into place once it is whole."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import orbax.checkpoint as ocp

from lbm_jax.errors import LbmError
from lbm_jax.training.step import TrainState

_KEPT = 2


class Checkpoints:
    def __init__(self, manager: ocp.CheckpointManager) -> None:
        self._manager = manager

    def save(self, step: int, state: TrainState) -> None:
        try:
            self._manager.save(step, args=ocp.args.StandardSave(state))
            self._manager.wait_until_finished()
        except ValueError as error:  # TensorStore's form of a failed write.
            raise LbmError(
                f"Cannot write to {self._manager.directory} ({str(error)[:120]}). Check the disk, and run again."
            ) from None

    def restore_latest(self, abstract_state: TrainState) -> TrainState | None:
        """The abstract state carries this machine's shardings, so any topology can restore."""
        step = self._manager.latest_step()
        if step is None:
            return None
        try:
            return self._manager.restore(step, args=ocp.args.StandardRestore(abstract_state))
        except Exception as error:  # Orbax raises TensorStore's failures as bare Exceptions.
            raise LbmError(
                f"The checkpoint {self._manager.directory / str(step)} cannot be read ({str(error)[:120]}). "
                "Move it away to resume from the one before."
            ) from None


@contextlib.contextmanager
def open_checkpoints(folder: Path) -> Iterator[Checkpoints]:
    options = ocp.CheckpointManagerOptions(max_to_keep=_KEPT, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(folder.resolve(), options=options) as manager:
        yield Checkpoints(manager)
