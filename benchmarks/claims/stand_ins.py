"""The stand-ins' recordings, as sources of a mixture."""

import yaml
from lab import LBM, Lab

from lbm_jax.files import builtin

_RECORDED = {False: 200, True: 100}  # Episodes, by whether they are disturbed.


def source(lab: Lab, robot: str, task: str, episodes: range, *, disturbed: bool = False, **keys) -> str:
    """Records if need be, and returns a file that trains on all of `episodes` and no others."""
    name, count = f"{robot}_{task}{'_recovering' * disturbed}", _RECORDED[disturbed]
    assert episodes.stop <= count
    flags = ["--episodes", count, *["--disturb", "--reaction", 1.6, "--seed", 1] * disturbed, "--out", f"data/{name}"]
    lab.run(f"data/{name}", *LBM, "record", "--embodiment", robot, "--task", task, *flags)
    mapping = yaml.safe_load(builtin.find("source", f"sim_{robot}").read_text())
    del mapping["description"]
    unused = [number for number in range(count) if number not in episodes]
    return lab.write(name, mapping | {"dataset": f"./data/{name}", "held_out": 0, "exclude": unused} | keys)
