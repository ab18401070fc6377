"""The processes of one job: how they meet, wait for each other, and end together. One process needs none of it.

They talk through the key-value store of JAX's coordinator, since a collective on the devices cannot wait for hours.
"""

import collections
import contextlib
import faulthandler
import itertools
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import jax
from jax._src.distributed import global_state  # The store has no public name. Orbax uses this one too.
from jax.experimental import multihost_utils

from lbm_jax import progress
from lbm_jax.errors import JobError, LbmError, Preempted, explain
from lbm_jax.runtime.devices import overlap_tpu_collectives

_FOREVER_MS = 30 * 24 * 3600 * 1000  # Heartbeats and the watchdog end a wait that is in vain.
_LINGER_SECONDS = 2  # For the others to read why the job ends, before the coordinator is gone.
_ENDING = "lbm/ending"

_messages = itertools.count()
_questions = itertools.count()
_barriers: collections.Counter[str] = collections.Counter()
_exiting = threading.Lock()

_STARTING_SECONDS = 1800  # The least that restoring, compiling and the first step may take.


@contextlib.contextmanager
def joined(coordinator: str | None, processes: int | None, process: int | None) -> Iterator[None]:
    """Joins the job's other processes during the block, if there is a `coordinator`.

    An exception in any process ends all of them, with its message and its exit status.
    """
    overlap_tpu_collectives()
    if not coordinator:
        yield
        return
    _initialize(coordinator, processes, process)
    follower = threading.Thread(target=_follow_ending, args=(global_state.client,), daemon=True)
    follower.start()
    preempted = None
    try:
        if not is_process_0():
            progress.be_quiet()
        yield
    except Preempted as error:  # All of them raise it, at the same step.
        preempted = error
    except BaseException as error:
        abort(error)
    wait_for_all("end")
    _store().key_value_set(_ENDING, "", allow_overwrite=True)
    follower.join()
    jax.distributed.shutdown()
    if preempted:
        raise preempted


def is_process_0() -> bool:
    """Returns whether this is process 0, which writes all of the run but the others' parts of a checkpoint."""
    return jax.process_index() == 0


def broadcast(compute: Callable[[], str]) -> str:
    """Runs `compute` on process 0, and returns its result on all. All must make the same calls in the same order."""
    if not (store := _store()):
        return compute()
    key = f"lbm/message/{next(_messages)}"
    if is_process_0():
        store.key_value_set(key, compute())
    return store.blocking_key_value_get(key, _FOREVER_MS)


def gather(own: str) -> list[str]:
    """Returns every process's text, in order. All must make the same calls in the same order."""
    if not (store := _store()):
        return [own]
    folder = f"lbm/message/{next(_messages)}"
    store.key_value_set(f"{folder}/{jax.process_index():06d}", own)
    wait_for_all("gather")
    return [text for _, text in sorted(store.key_value_dir_get(folder))]


@contextlib.contextmanager
def process_0_first() -> Iterator[None]:
    """Runs the block on process 0 first, and then on the others, which so find its results in the cache."""
    if not is_process_0():
        broadcast(str)
    yield
    if is_process_0():
        broadcast(str)


def wait_for_all(name: str) -> None:
    """Waits until every process reaches the barrier `name`. Any thread may call it, with a name of its own."""
    if store := _store():
        _barriers[name] += 1
        store.wait_at_barrier(f"lbm/{name}/{_barriers[name]}", _FOREVER_MS)


@contextlib.contextmanager
def watching_for_sigterm() -> Iterator[Callable[[], bool]]:
    """Yields a function that tells whether SIGTERM has come. All processes must call it equally often.

    It turns true on all of them at once, whichever got the signal. It stays true, and may be called once more after the
    block.
    """
    received: list[int] = []
    if _store():

        def ask() -> bool:
            if not received and multihost_utils.reached_preemption_sync_point(next(_questions)):
                received.append(signal.SIGTERM)
            return bool(received)

        if not global_state.preemption_sync_manager:
            jax.config.update("jax_enable_preemption_service", True)
            global_state.initialize_preemption_sync_manager()
            ask()  # The agreed sync point is the call after the last one, and JAX stops only at exactly that call.
        yield ask
        return
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
            stack.callback(signal.signal, signal.SIGTERM, before or signal.SIG_DFL)
        yield lambda: bool(received)


def abort(error: BaseException) -> NoReturn:
    """Ends the whole job from any thread. An orderly exit would wait for processes that may never answer."""
    status, message = explain(error) or (1, "".join(traceback.format_exception(error)).rstrip())
    if not (store := global_state.client):
        _exit(status, message)
    message = f"process {global_state.process_id}: {message}"

    def tell() -> None:
        with contextlib.suppress(Exception):  # Only the first to fail gets through, and that one has the cause.
            store.key_value_set(_ENDING, f"{status} {message}")

    threading.Thread(target=tell, daemon=True).start()
    time.sleep(_LINGER_SECONDS)  # The follower takes over, unless the coordinator is dead or frozen.
    _exit(status, message)


def _initialize(coordinator: str, processes: int | None, process: int | None) -> None:
    # JAX would swallow SIGTERM from here on. Until there is something to save, it should end the process.
    jax.config.update("jax_enable_preemption_service", False)
    faulthandler.enable()  # JAX aborts the process when another one's heartbeats stop.
    if coordinator != "auto":
        address = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", coordinator)
        try:
            jax.distributed.initialize(
                coordinator, processes, process, cluster_detection_method="deactivate", coordinator_bind_address=address
            )
        except RuntimeError as error:
            raise JobError(
                f"--coordinator: cannot meet at {coordinator} ({str(error).splitlines()[0][:120]}). Name a free port "
                "of process 0's host."
            ) from None
        return
    try:
        jax.distributed.initialize()
    except ValueError:
        raise LbmError(
            "--coordinator auto: this is no TPU pod, or job that JAX knows. Give HOST:PORT in its place."
        ) from None


def _store() -> Any:
    if jax.process_count() > 1 and not global_state.client:
        raise LbmError(f"These devices belong to {jax.process_count()} hosts. On each, add --coordinator auto.")
    return global_state.client


def _follow_ending(store: Any) -> None:
    while True:
        try:
            ending = store.blocking_key_value_get(_ENDING, _FOREVER_MS)
            break
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                _exit(1, "The job's first process is gone. Start all of them again to go on.")
    if ending:
        status, _, message = ending.partition(" ")
        _exit(int(status), message, _LINGER_SECONDS)


def _exit(status: int, message: str, linger: float = 0) -> NoReturn:
    _exiting.acquire()  # A second thread waits here for the end.
    with contextlib.suppress(OSError):  # The log may be on the full disk.
        print(f"lbm: {message}", file=sys.stderr, flush=True)
    time.sleep(linger)
    os._exit(status)


@contextlib.contextmanager
def watchdog(seconds: int) -> Iterator[Callable[[int], None]]:
    """Aborts the job if no step ends for `seconds`, or never for 0. Yields the function to call after each step."""
    last: int | None = None
    finished = threading.Event()

    def beat(step: int) -> None:
        nonlocal last
        last = step

    def watch() -> None:
        seen = None
        waited = 0
        while not finished.wait(1):  # Counting the rounds leaves out any time for which this process was suspended.
            waited = waited + 1 if last == seen else 0
            seen = last
            if waited >= (max(seconds, _STARTING_SECONDS) if seen is None else seconds):
                with contextlib.suppress(OSError):
                    faulthandler.dump_traceback(sys.__stderr__ or sys.stderr)
                where = "before its first step" if seen is None else f"after step {seen}"
                abort(
                    JobError(
                        f"Training stalled for {waited} s {where}; the stacks above show where. A host, a device or "
                        "the data may be out of reach. Run the same command again, or raise --config.stall_seconds."
                    )
                )

    if seconds:
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield beat
    finally:
        finished.set()
