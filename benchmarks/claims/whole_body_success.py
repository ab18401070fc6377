"""One policy for the nine short tasks of `atlas`. Only the instruction and the images say which task it has."""

import report
from lab import Lab, at_once
from protocol import Side, learn, mixture, open_lab, play
from stand_ins import source

# Each task's weight, and the share of its samples from the first frames, where the policy must find a named cube.
TASKS = {"pick_place": (1.5, 0.4), "sort": (2.5, 0.15), "crouch_pick": (2, 0.05), "step_and_place": (2.5, 0.15)}
TASKS |= {"tire": (1, 0.1), "rope": (2.5, 0.3)} | dict.fromkeys(("lid", "heavy_lift", "cloth"), (1.5, 0.1))
EARLY = {"rope": 50}  # Frames, where there are more than 6. The head has to turn before the rope's end can be seen.
DEMONSTRATIONS, EPISODES = 100, {"tuning": 6, "final": 8}  # Of each task.
CANDIDATES = ({},)
SCENES = 4000  # The expert of `rope` was changed after tests on those from 2000 and 3000 on.


def all_tasks(lab: Lab) -> str:
    def weighted(task):
        weight, share = TASKS[task]
        # A jostled hand loses its press on the towel so often that recording takes several times as long.
        keys = {"jostled": task != "cloth", "early_frames": {"count": EARLY.get(task, 6), "share": share}}
        return source(lab, "atlas", task, range(DEMONSTRATIONS), **keys), weight

    return mixture(lab, "whole_body", dict(at_once(weighted, TASKS)))


def figure(rates: report.Rates):
    return report.mean(rates["atlas"])


def main(lab: Lab) -> None:
    data = {"mixture": all_tasks(lab)}
    side = Side(
        CANDIDATES,
        lambda candidate, seed: learn(lab, "whole_body", ["train", "multitask"], data | candidate | {"seed": seed}),
        lambda run, stage, scenes: play(lab, run, scenes, EPISODES[stage]),
        SCENES,
    )
    report.publish(lab, "whole_body_success", {"atlas": side.measure()}, figure)


if __name__ == "__main__":
    main(open_lab(__doc__))
