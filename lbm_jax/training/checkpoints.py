"""The training state, through Orbax's manager. Every host writes its share of a checkpoint while training goes on.

On a disk, the manager does it all. It cannot use S3, so for a bucket each process has a manager on its own disk. Each
uploads its chunks, process 0 then adds the mark of a whole checkpoint, and the manager's policy prunes the bucket.
"""

import contextlib
import datetime
import functools
import logging
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from orbax.checkpoint import checkpoint_managers as preservation

from lbm_jax.errors import JobError, LbmError, StorageError
from lbm_jax.io.upgrades import upgrade_path
from lbm_jax.model.params import is_by_path
from lbm_jax.runtime import distributed
from lbm_jax.training.checkpoint_download import Download, downloading, is_chunk
from lbm_jax.training.run_folder import CHECKPOINTS_FOLDER, COMMIT_FILE, RunFolder
from lbm_jax.training.run_record import RunRecord
from lbm_jax.training.step import TrainState

_PRUNED = "pruned"


class _Manager(ocp.CheckpointManager):
    def reached_preemption(self, step: int) -> bool:
        """Leaves JAX's preemption service to the train loop. It serves only one counter of steps."""
        return False


class Checkpoints:
    """Saves, reads and prunes a run's checkpoints. Every process must make it, and make the same calls."""

    def __init__(self, run: RunFolder, record: RunRecord) -> None:
        self._run = run
        # With no primary host, each makes its own folders. With one file per chunk, their uploads merge by themselves.
        options = ocp.options.MultiprocessingOptions(primary_host=None if run.bucket else 0)
        # Replicas take turns with whole arrays. If each wrote a part of each, a pod would make many tiny objects.
        arrays = ocp.type_handlers.ArrayHandler(
            primary_host=options.primary_host, use_replica_parallel=False, balance_arrays_across_replicas=True
        )
        _quieten_orbax()
        tree = ocp.PyTreeCheckpointHandler(
            use_ocdbt=not run.bucket,
            multiprocessing_options=options,
            type_handler_registry=ocp.type_handlers.create_type_handler_registry(
                (jax.Array, arrays), (np.ndarray, ocp.type_handlers.NumpyHandler())
            ),
        )
        # If folders were made in the background, all hosts would write once the first had its own, and a slower
        # host would then clear its folder.
        folders = ocp.options.AsyncOptions(create_directories_asynchronously=not run.bucket)
        self._policy = _preservation_policy(record)
        settings = ocp.CheckpointManagerOptions(
            preservation_policy=preservation.LatestN(None) if run.bucket else self._policy,
            multiprocessing_options=options,
            async_options=folders,
            enable_per_process_directory_creation=bool(run.bucket),
            todelete_subdir=_PRUNED,  # Renamed first, so that a kill leaves nothing that only looks whole.
            save_root_metadata=False,
            lightweight_initialize=True,
        )
        with self._explaining_writes():
            self._manager = _Manager(run.local / CHECKPOINTS_FOLDER, item_handlers={"default": tree}, options=settings)
        self._reader = ocp.Checkpointer(ocp.CompositeCheckpointHandler(default=tree))

    def begin(self, step: int, state: TrainState) -> None:
        """Starts a save, and returns once the state has left the devices.

        Every process then calls `finish`, from any thread.
        """
        with self._explaining_writes():
            self._manager.save(step, args=ocp.args.Composite(default=ocp.args.PyTreeSave(state)), force=True)

    def finish(self, step: int) -> None:
        """Waits until the checkpoint is written, and uploads it if the run is in a bucket."""
        with self._explaining_writes():
            self._manager.wait_until_finished()
        if distributed.is_process_0():
            shutil.rmtree(self._run.local / CHECKPOINTS_FOLDER / _PRUNED, ignore_errors=True)
        if self._run.bucket:
            name = f"{CHECKPOINTS_FOLDER}/{step}"
            mark = self._local(step) / COMMIT_FILE
            self._run.push(name, only=lambda path: path != mark and (distributed.is_process_0() or is_chunk(path.name)))
            distributed.wait_for_all("uploaded")
            if distributed.is_process_0():
                self._run.push(f"{name}/{COMMIT_FILE}")
                self._prune_bucket()
            shutil.rmtree(self._local(step))

    @contextlib.contextmanager
    def reading(self, step: int) -> Iterator["Stored"]:
        """Yields the checkpoint of a step. Of one in a bucket, a host downloads once what its devices need."""
        name = f"{CHECKPOINTS_FOLDER}/{step}"
        if not self._run.bucket:
            yield Stored(self._reader, self._local(step), str(self._run.place / name))
            return
        with downloading(self._run.bucket / name) as download:
            yield Stored(self._reader, download.folder, str(self._run.bucket / name), download)

    def close(self) -> None:
        """Waits for any save that is under way, and closes Orbax."""
        self._manager.close()

    def _prune_bucket(self) -> None:
        now = datetime.datetime.now(datetime.UTC)
        saved = [ocp.checkpoint_manager.CheckpointInfo(step, now, None) for step in self._run.saved_steps()]
        kept = self._policy.should_preserve(saved, context=preservation.PreservationContext())
        for checkpoint, is_kept in zip(saved, kept, strict=True):
            if not is_kept:
                self._run.remove_checkpoint(checkpoint.step)

    def _local(self, step: int) -> Path:
        return self._run.local / CHECKPOINTS_FOLDER / str(step)

    @contextlib.contextmanager
    def _explaining_writes(self) -> Iterator[None]:
        try:
            yield
        except (TimeoutError, jax.errors.JaxRuntimeError) as error:
            raise _lost_peer(error) from None
        except (ValueError, OSError) as error:  # The first is TensorStore's form of a failed write.
            raise StorageError(
                f"Cannot write a checkpoint to {self._run.local} ({_cause(error)}). The earlier ones are whole. "
                "Make room or mend the disk, and run the same command again."
            ) from None


class Stored:
    """Reads one checkpoint from this host's disk."""

    def __init__(self, orbax: ocp.Checkpointer, folder: Path, name: str, download: Download | None = None) -> None:
        self._orbax = orbax
        self._download = download
        self._folder = folder
        self._name = name

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each trained array, by its current path."""
        return {upgrade_path(path): tuple(each.shape) for path, each in self._weights.items()}

    def restore(self, like: TrainState) -> TrainState:
        """Restores the state with the shardings of `like`, whatever those of the job that saved it.

        Where `like` has NumPy arrays, they are restored to the host.
        """
        if self._download:
            self._download.fetch_chunks(like)
        stored_as = {upgrade_path(path): path for path in self._weights}
        like = _renamed(like, lambda path: stored_as.get(path, path))
        arguments = ocp.args.PyTreeRestore(like, ocp.checkpoint_utils.construct_restore_args(like))
        with self._explaining():
            state = self._orbax.restore(self._folder, args=ocp.args.Composite(default=arguments))["default"]
        return _renamed(state, upgrade_path)

    @functools.cached_property
    def _weights(self) -> dict[str, Any]:
        with self._explaining():
            tree: Any = self._orbax.metadata(self._folder).item_metadata
            return dict(tree["default"]["weights"])

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax raises TensorStore's failures as bare Exceptions.
            if "RESOURCE_EXHAUSTED" in str(error):
                raise
            if isinstance(error, TimeoutError | jax.errors.JaxRuntimeError):
                raise _lost_peer(error) from None
            raise LbmError(
                f"The checkpoint {self._name} cannot be read ({_cause(error)}). "
                "Move it away to resume from the one before."
            ) from None


def _preservation_policy(record: RunRecord) -> preservation.PreservationPolicy:
    """Keeps the last `keep_last` checkpoints, those at multiples of `keep_every`, and the last before each change."""
    policies = [
        preservation.LatestN(record.keep_last),
        preservation.CustomSteps([each.step for each in record.changes]),
    ]
    regular = [preservation.EveryNSteps(record.keep_every)] if record.keep_every else []
    return preservation.AnyPreservationPolicy([*policies, *regular])


def _renamed(state: TrainState, rename: Callable[[str], str]) -> TrainState:
    def visit(part: Any) -> Any:
        return {rename(path): each for path, each in part.items()} if is_by_path(part) else part

    return jax.tree.map(visit, state, is_leaf=is_by_path)


@functools.cache
def _quieten_orbax() -> None:
    logging.getLogger("absl").addFilter(_is_news)
    logging.getLogger("asyncio").addFilter(_is_not_of_another_array)
    # After one array has failed, TensorStore still reports on the others, to an event loop that Orbax has closed.
    late = "Event loop is closed"
    unraisable = sys.unraisablehook
    uncaught = sys.excepthook
    sys.unraisablehook = lambda found: None if str(found.exc_value) == late else unraisable(found)
    sys.excepthook = lambda kind, error, trace: None if str(error) == late else uncaught(kind, error, trace)


def _is_news(record: logging.LogRecord) -> bool:
    """Filters Orbax's log: drops its warnings about a bucket's settings, and the failures that it also raises."""
    is_raised = record.exc_info and "orbax" in record.pathname
    return not (is_raised or re.search("size logging disabled|Skipping merge of OCDBT", record.getMessage()))


def _is_not_of_another_array(record: logging.LogRecord) -> bool:
    """Filters asyncio's log. Orbax raises the first array's failed write, and leaves the others' to be logged."""
    return not re.search(r"exception was never retrieved\nfuture: .*(/orbax/|os_error_code)", record.getMessage())


def _lost_peer(error: Exception) -> Exception:
    if "RESOURCE_EXHAUSTED" in str(error):
        return error
    return JobError(f"A host or a device stopped answering at a checkpoint ({_cause(error)}). Start the job again.")


def _cause(error: Exception) -> str:
    found = re.search(r"os_error_code='(\d+)'", str(error))
    return os.strerror(int(found[1])) if found else getattr(error, "strerror", None) or str(error)[:120]
