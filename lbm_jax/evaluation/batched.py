"""Rollouts side by side, with one batch of inference for all of them at a time.

Each row of the batch is an environment slot, and episode `n` runs in slot `n % slots`. A batch waits for every
slot, so what is in it does not depend on how the slots are spread over processes. Workers import no JAX.
"""

import contextlib
import dataclasses
import multiprocessing
import threading
import traceback
from collections.abc import Callable, Generator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from lbm_jax.errors import JobError, LbmError
from lbm_jax.evaluation.log import Protocol, Rollout
from lbm_jax.evaluation.rollout import MakeScene, roll_out
from lbm_jax.parallel import follow_parent


class Request(NamedTuple):
    """Asks for one action chunk. `prefix` holds the actions that real-time chunking has committed."""

    observation: Mapping[str, Any]
    seed: int
    prefix: Float[np.ndarray, "committed action"] | None


# From the waiting slots' requests to their chunks, both by slot.
Answer = Callable[[Mapping[int, Request]], Mapping[int, Float[np.ndarray, "steps action"]]]


@dataclasses.dataclass(frozen=True)
class Job:
    """Describes the rollouts of one robot at one task. `slots` is the number of environment slots."""

    make_scene: MakeScene
    described: dict[str, Any]  # What the policy's `describe` returned.
    protocol: Protocol
    episodes: int
    slots: int
    log: Path | None = None
    stem: str = ""  # The start of its trajectory files' names.
    skipped: frozenset[int] = frozenset()  # Episodes that have been played before.


def run_batched(job: Job, answer: Answer, workers: int) -> Generator[Rollout, None, None]:
    """Yields a job's rollouts in the order that they end. With one worker they run in this process.

    Close the generator when done.
    """
    context = multiprocessing.get_context("spawn")  # Forking a process that has started JAX can deadlock.
    pipes = [context.Pipe() for _ in range(min(job.slots, job.episodes))]
    ours, theirs = (dict(enumerate(ends)) for ends in zip(*pipes, strict=True))
    runners: list[Any] = []
    try:
        for worker in range(workers := min(workers, len(pipes))):
            share = {slot: end for slot, end in theirs.items() if slot % workers == worker}
            runner: Any = context.Process if workers > 1 else threading.Thread
            (runner := runner(target=_work, args=(job, share, workers > 1), daemon=True)).start()
            runners.append(runner)
        for end in theirs.values() if workers > 1 else ():
            end.close()  # So that a worker's death shows.
        waiting = list(ours)
        while waiting:
            requests = {}
            for slot in waiting:
                while isinstance(message := _receive(ours[slot]), Rollout):
                    yield message
                if message:
                    requests[slot] = message
            for slot, chunk in answer(requests).items() if (waiting := list(requests)) else ():
                ours[slot].send(chunk)
    finally:
        for end in ours.values():
            end.close()
        for runner in runners:
            runner.join()


def _receive(end: Connection) -> Rollout | Request | None:
    try:
        message = end.recv()
    except (EOFError, OSError):
        raise JobError("An evaluation worker died, perhaps for lack of memory. Try fewer --workers.") from None
    if isinstance(message, BaseException):
        raise message
    return message


def _work(job: Job, ends: Mapping[int, Connection], is_process: bool) -> None:
    if is_process:
        follow_parent()
    turn = threading.Lock()  # Threads that ran at once would only fight over the interpreter.
    threads = [
        threading.Thread(target=_Slot(job, end, turn).run, args=(slot,), daemon=True) for slot, end in ends.items()
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)


class _Slot:
    """Plays one environment slot's episodes, and acts as their policy by sending requests to the parent."""

    def __init__(self, job: Job, end: Connection, turn: threading.Lock) -> None:
        self._job = job
        self._end = end
        self._turn = turn

    def run(self, slot: int) -> None:
        with contextlib.suppress(EOFError, OSError), self._end:  # The parent has given up.
            try:
                with self._turn:
                    episodes = range(slot, self._job.episodes, self._job.slots)
                    self._play([each for each in episodes if each not in self._job.skipped])
                self._end.send(None)
            except Exception as error:
                is_known = isinstance(error, LbmError | OSError)  # A user's own class may not cross a pipe.
                self._end.send(error if is_known else RuntimeError("".join(traceback.format_exception(error))))

    def describe(self, embodiment: str | None = None) -> dict[str, Any]:
        return self._job.described

    def infer(
        self, observation: Mapping[str, Any], embodiment: str | None, seed: int, *, prefix: np.ndarray | None = None
    ) -> dict[str, Any]:
        return {"actions": self._tell(Request(observation, seed, prefix))}

    def _play(self, episodes: Sequence[int]) -> None:
        job = self._job
        with contextlib.closing(job.make_scene()) as scene:
            for episode in episodes:
                rollout, trajectory = roll_out(self, job.described["embodiment"], scene, job.protocol, episode)
                if job.log:
                    trajectory.save(job.log / (name := f"trajectories/{job.stem}_{episode}.npz"))
                    rollout = rollout.model_copy(update={"trajectory": name})
                self._tell(rollout)

    def _tell(self, message: Request | Rollout) -> Any:
        self._turn.release()
        try:
            self._end.send(message)
            return self._end.recv() if isinstance(message, Request) else None
        finally:
            self._turn.acquire()
