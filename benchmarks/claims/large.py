"""How the configs with a pretrained ViT train on a CPU: on cached features of few frames from many scenes."""

import yaml
from lab import LBM, Lab, at_once
from protocol import play

from lbm_jax.io import builtin

SCENES = 2000

# What a CPU needs. The DiT and the encoders keep their sizes, and the history keeps its images.
ON_A_CPU = {
    "batch_size": 32,
    "feature_cache_gb": 20,
    "optimizer.freeze_encoder": True,
    "optimizer.warmup_steps": 100,
    "optimizer.final_factor": 0,
    "flow.draws": 1,
    "model.remat": "none",
    "model.scan": False,
    **{f"augment.{name}": 0 for name in ("shift", "brightness", "contrast", "saturation", "hue")},
}
FEW_TOKENS = {"model.image.size": 96, "model.image.tokens": 2, "model.image.keypoints": 16}
SCRIPTED = {"flow.huber": 0.02, "flow.state_noise": 0.02}  # As `tiny` has them.
PRETRAINING = ON_A_CPU | FEW_TOKENS | SCRIPTED | {"model.time_shift": 8, "optimizer.base_width": 256}


def source(lab: Lab, robot: str, episodes: int = 600, stride: int = 8) -> str:
    """Records `pick_place` if need be, and returns a file that trains on one frame in `stride`."""
    folder = f"data/sim_{robot}" if episodes <= 600 else f"data/{robot}_{episodes}"
    lab.run(
        folder, *LBM, "record", "--embodiment", robot, "--task", "pick_place", "--episodes", episodes, "--out", folder
    )
    mapping = yaml.safe_load(builtin.find("source", f"sim_{robot}").read_text())
    keys = {"dataset": f"./{folder}", "held_out": 0, "stride": stride, "early_frames": {"count": 2, "share": 0.35}}
    return lab.write(robot, mapping | keys)


def tested(lab: Lab, tests: dict[str, tuple[str, ...]]) -> dict[str, dict]:
    """Each test is a run and its flags. It plays 50 scenes for each robot, which no tuning saw."""
    outcomes = at_once(lambda test: play(lab, test[0], SCENES, 50, *test[1:]), tests.values())
    return {name: {"outcomes": [each]} for name, each in zip(tests, outcomes, strict=True)}
