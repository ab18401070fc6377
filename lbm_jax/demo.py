"""Record, train, evaluate: the same calls as `lbm record`, `lbm train` and `lbm eval`. Each stage resumes."""

from collections.abc import Mapping
from pathlib import Path

from lbm_jax.evaluation.closed_loop import evaluate
from lbm_jax.evaluation.results import Result
from lbm_jax.evaluation.rollout import Protocol
from lbm_jax.model import hub
from lbm_jax.sim.recording import record
from lbm_jax.sim.robots import STAND_INS
from lbm_jax.training.config import load_config
from lbm_jax.training.run import train


def run_demo(
    workdir: Path, demonstrations: int, episodes: int, overrides: Mapping[str, str]
) -> tuple[list[Result], Path]:
    """Returns the results, and the path of a rollout video."""
    config, data, video = load_config("tiny", overrides), workdir / "data", workdir / "rollouts.mp4"
    hub.locate(config.model.text.encoder)  # If the hub is out of reach, say so before minutes of recording.
    for embodiment in STAND_INS:
        record(embodiment, "pick_place", demonstrations, data / f"sim_{embodiment}")
    train(config, workdir, data)
    return evaluate(workdir, Protocol(), episodes, video=video), video
