"""The stand-ins' recordings, as sources of a mixture."""

import yaml
from lab import LBM, Lab

from lbm_jax.io import builtin


def source(
    lab: Lab, robot: str, task: str, episodes: range, *, disturbed: bool = False, jostled: bool = False, **keys
) -> str:
    """Records if need be, and returns a file that trains on all of `episodes` and no others."""
    name = f"{robot}_{task}{'_recovering' * disturbed}{'_jostled' * jostled}"
    is_common = task == "pick_place" or (robot, task) == ("atlas", "lid")
    count = 200 if is_common and not (disturbed or jostled) else 100  # The most that any experiment takes.
    assert episodes.stop <= count
    manner = ["--disturb", "--reaction", 1.6, "--seed", 1] * disturbed + ["--jostle", 0.007] * jostled
    flags = ["--episodes", count, *manner, "--out", f"data/{name}"]
    lab.run(f"data/{name}", *LBM, "record", "--embodiment", robot, "--task", task, *flags)
    mapping = yaml.safe_load(builtin.find("source", f"sim_{robot}").read_text())
    del mapping["description"]
    unused = [number for number in range(count) if number not in episodes]
    return lab.write(name, mapping | {"dataset": f"./data/{name}", "held_out": 0, "exclude": unused} | keys)
