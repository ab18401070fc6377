"""`solo` learns each of its three tasks from a few demonstrations, after pretraining on the other two."""

from collections.abc import Collection

from lab import Lab, at_once
from protocol import Side, learn, mixture, play
from stand_ins import source

# Each task's weight in pretraining, and the share of its samples from the first frames.
TASKS = {"pick_place": (1, 0.4), "lid": (1, 0.1), "sort": (2, 0.15)}
FEW, MOST = 4, 100  # Demonstrations of each task.
PRETRAINING_STEPS, STEPS = 2000, 500
PLAIN_IMAGES = {"augment.repaint": 0, "augment.shift": 0}  # Runs this short do not repay augmentation.
CANDIDATES = {"augment.shift": 0}, {"augment.shift": 0, "model.history": 0}
EPISODES = {"tuning": 60, "final": 102}  # Of all tasks together.


def side(
    lab: Lab,
    demonstrations: int = FEW,
    *,
    pretraining: int = MOST,
    pretraining_steps: int = PRETRAINING_STEPS,
    scratch: bool = False,
    tasks: Collection[str] = TASKS,
    scenes: int = 3000,
) -> Side:
    """`pretraining` counts demonstrations too. With `scratch`, its steps go to the task itself."""

    def train(candidate, seed):
        config = {"steps": STEPS + pretraining_steps * scratch, "held_out_errors": False, "seed": seed}

        def teach(task):
            # `--scratch` takes its architecture.
            base = _pretrain(lab, task, pretraining, pretraining_steps, 0 if scratch else seed)
            command = ["finetune", _source(lab, task, demonstrations, seed), "--from", base, *["--scratch"] * scratch]
            return learn(lab, task, command, config | candidate)

        return at_once(teach, tasks)

    def test(runs, stage, scenes):
        played = at_once(lambda run: play(lab, run, scenes, EPISODES[stage] // len(runs)), runs)
        return {task: outcomes for each in played for task, outcomes in each.items()}

    return Side(CANDIDATES, train, test, scenes)


def _pretrain(lab: Lab, left_out: str, demonstrations: int, steps: int, seed: int) -> str:
    weights = {_source(lab, task, demonstrations, seed): TASKS[task][0] for task in TASKS if task != left_out}
    config = {"mixture": mixture(lab, "pretraining", weights), "steps": steps, "seed": seed}
    return learn(lab, f"without_{left_out}", ["train", "tiny"], config | PLAIN_IMAGES)


def _source(lab: Lab, task: str, count: int, seed: int) -> str:
    """Each training seed has other demonstrations, as far as there are enough."""
    start = min(seed * count, MOST - count)
    return source(lab, "solo", task, range(start, start + count), early_frames={"count": 6, "share": TASKS[task][1]})
