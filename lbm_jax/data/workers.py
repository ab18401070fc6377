"""Makes batches ahead of the train loop, in a thread or in worker processes, through Grain."""

import contextlib
import functools
import math
import re
import resource
import signal
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

import grain
import numpy as np

from lbm_jax.data.buffers import Buffers, Ticket, open_buffers
from lbm_jax.errors import JobError, LbmError
from lbm_jax.parallel import follow_parent
from lbm_jax.robot.batch import Batch

BATCHES_PER_WORKER = 4  # The most that one holds: being built, in its queue, and on the way.
# At least one batch is made ahead, however large.
_PREFETCHED = 8
_PREFETCHED_BYTES = 2**30
_OPEN_FILES = 8192
_SMALLEST_SHARED = 2**16  # Bytes. Mapping shared memory for a smaller array costs more than sending it.

Build = Callable[[int, np.ndarray], Batch]  # Takes a step, and the array to write its images into.


class _Delivery(NamedTuple):
    """Carries a worker's batch or its error. Grain would bury an exception's message under the worker's traceback."""

    batch: Batch | None = None  # Its pixels are in the buffer of the ticket.
    ticket: Ticket | None = None
    error: LbmError | None = None


def made_ahead(
    build: Build, steps: range, pixels: tuple[int, ...], workers: int, threads: int = 0
) -> Generator[Batch, None, None]:
    """Yields the batches of `steps` in order. `pixels` is the shape of a batch's images.

    With `threads`, each worker builds that many at once, which helps where building waits for a network.
    """
    ahead = min(_PREFETCHED, max(1, _PREFETCHED_BYTES // math.prod(pixels)))
    threads = min(threads, ahead)
    with open_buffers(pixels, shared=workers > 0) as buffers:
        jobs = grain.MapDataset.range(steps.start, steps.stop).map(functools.partial(_deliver, build, buffers))
        if workers:
            _allow_many_files()
            dataset = grain.experimental.WithOptionsIterDataset(
                jobs.to_iter_dataset(grain.ReadOptions(threads, threads)),
                grain.experimental.DatasetOptions(min_shm_size=_SMALLEST_SHARED),
            ).mp_prefetch(grain.MultiprocessingOptions(workers, per_worker_buffer_size=1), worker_init_fn=_start_worker)
        else:
            dataset = jobs.to_iter_dataset(grain.ReadOptions(max(1, threads), ahead))
        with contextlib.closing(iter(dataset)) as deliveries:
            for batch, ticket, error in _explaining_deaths(deliveries):
                if error:
                    raise error
                assert batch
                assert ticket
                yield batch.with_pixels(buffers.receive(ticket))


def _deliver(build: Build, buffers: Buffers, step: int) -> _Delivery:
    try:
        ticket, pixels = buffers.take()
        return _Delivery(build(step, pixels).with_pixels(None), ticket)
    except LbmError as error:
        return _Delivery(error=error)


def _allow_many_files() -> None:
    """Raises the limit of open files. Each worker costs about 20, and the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _start_worker(number: int, count: int) -> None:
    follow_parent()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Schedulers send it to every process, and the last steps need data.


def _explaining_deaths(deliveries: Iterator[_Delivery]) -> Iterator[_Delivery]:
    try:
        yield from deliveries
    except RuntimeError as error:
        if not (death := re.search(r"terminated unexpectedly with exit code (-?\d+)", str(error))):
            raise
        raise JobError(
            f"A loader worker died with status {death[1]}. If the host ran out of memory, lower --config.workers. "
            "Run the same command again to go on."
        ) from None
