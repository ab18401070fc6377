"""One closed-loop episode. The policy gets what a real robot has: pictures, proprioception and the instruction."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from lbm_jax.evaluation.real_time import SimulatedExecutor
from lbm_jax.sim.seeds import episode_rng
from lbm_jax.sim.tasks.task import Task
from lbm_jax.sim.world import World

# From an observation and a seed to a chunk of actions.
Act = Callable[[Mapping[str, Any], int], Float[np.ndarray, "steps action"]]

MOVED_METRES = 0.02


@dataclasses.dataclass(frozen=True)
class Protocol:
    seed: int = 0
    swap_instruction: bool = False
    unseen_wording: bool = False
    speed: float = 1.0
    latency: float | None = None  # Seconds. With none and at the usual speed, the world waits for each chunk.
    naive: bool = False

    @property
    def in_real_time(self) -> bool:
        return self.latency is not None or self.speed != 1 or self.naive


@dataclasses.dataclass(frozen=True)
class Outcome:
    succeeded: bool  # At the scene's original goal.
    followed: bool  # At the goal that the policy was told, which a swap makes another.
    moved_original: bool  # At any moment, by more than `MOVED_METRES`.
    seconds: float
    held_steps: int = 0
    seam_accelerations: Mapping[str, Sequence[float]] = dataclasses.field(default_factory=dict)


def roll_out(
    act: Act,
    world: World,
    task: Task,
    protocol: Protocol,
    episode: int,
    watch: Callable[[str], None] | None = None,
    history: Sequence[int] = (),
) -> Outcome:
    """Executes half of each chunk, and the world waits for the next. `history` is the policy's `history_steps`."""

    def drive(prompt: str, rng: np.random.Generator) -> Iterator[np.ndarray]:
        steps, seen = 0, {}
        while True:
            seen[steps] = _sense(world)
            earlier = {"history": [seen[steps - back] for back in history if back <= steps]} if history else {}
            chunk = act(seen[steps] | {"prompt": prompt} | earlier, int(rng.integers(2**31)))
            for action in chunk[: (executed := max(1, len(chunk) // 2))]:
                yield action
                steps += 1
                if any((steps + back) % executed == 0 for back in history):  # Only such frames are rendered.
                    seen[steps] = _sense(world)

    return _run(drive, world, task, protocol, episode, watch)


def roll_out_in_real_time(
    policy: Any,
    name: str,
    world: World,
    task: Task,
    protocol: Protocol,
    episode: int,
    watch: Callable[[str], None] | None = None,
) -> Outcome:
    """Through the executor that a robot runs. `name` is the policy's for the robot."""
    executors = []

    def drive(prompt: str, rng: np.random.Generator) -> Iterator[np.ndarray]:
        timing: Any = {"speed": protocol.speed, "latency": protocol.latency or 0, "naive": protocol.naive}
        executors.append(executor := SimulatedExecutor(policy, name, seed=int(rng.integers(2**31)), **timing))
        while True:
            yield executor.step(_Senses(world, prompt))

    outcome, (executor,) = _run(drive, world, task, protocol, episode, watch), executors
    return dataclasses.replace(
        outcome, held_steps=executor.held_steps, seam_accelerations=executor.seam_accelerations()
    )


class _Senses(Mapping[str, Any]):
    """An observation whose pictures are rendered only if they are read."""

    def __init__(self, world: World, prompt: str) -> None:
        self._parts: dict[str, Callable[[], Any]] = {
            "images": world.images,
            "state": world.state,
            "prompt": lambda: prompt,
        }

    def __getitem__(self, key: str) -> Any:
        return self._parts[key]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)


def _sense(world: World) -> dict[str, Any]:
    return {"images": world.images(), "state": world.state()}


def _run(
    drive: Callable[[str, np.random.Generator], Iterator[np.ndarray]],
    world: World,
    task: Task,
    protocol: Protocol,
    episode: int,
    watch: Callable[[str], None] | None,
) -> Outcome:
    """It ends when a goal is reached, the robot falls, or time is up. `watch` gets the instruction after every step."""
    rng = episode_rng("evaluate", world.embodiment.name, protocol.seed, episode)
    task.reset(world, rng)
    goal = task.goals[episode % len(task.goals)]
    other = str(rng.choice([each for each in task.goals if each != goal]))
    told = other if protocol.swap_instruction else goal
    prompt = str(rng.choice(task.wordings(told, unseen=protocol.unseen_wording)))
    origin, moved, succeeded, followed = task.position(world, goal), False, False, False
    actions, steps, limit = drive(prompt, rng), 0, task.time_limit * world.embodiment.rate_hz / min(protocol.speed, 1)
    while steps < limit and not (succeeded or followed or world.has_fallen):
        world.step(next(actions))
        steps += 1
        moved = moved or bool(np.linalg.norm(task.position(world, goal) - origin) > MOVED_METRES)
        succeeded = task.achieved(world, goal) and not world.has_fallen
        followed = succeeded if told == goal else task.achieved(world, told) and not world.has_fallen
        if watch:
            watch(prompt)
    return Outcome(succeeded, followed, moved, steps / world.embodiment.rate_hz)
