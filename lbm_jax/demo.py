"""Record, train, evaluate: the same calls as `lbm record`, `lbm train` and `lbm eval`. Each stage resumes."""

from collections.abc import Mapping
from pathlib import Path

from lbm_jax.data.datasets.episodes import open_dataset
from lbm_jax.data.sources.access import Access
from lbm_jax.errors import LbmError
from lbm_jax.evaluation.closed_loop import Effort, evaluate
from lbm_jax.evaluation.log import Protocol
from lbm_jax.evaluation.results import Result
from lbm_jax.model.encoders import hub
from lbm_jax.sim.recording import record
from lbm_jax.training.config import load_config
from lbm_jax.training.run_folder import RunFolder
from lbm_jax.training.run_record import read_record
from lbm_jax.training.train import train

_ROBOTS = "atlas", "atlas_mts", "ramen"


def run_demo(
    workdir: Path, demonstrations: int, episodes: int, overrides: Mapping[str, str]
) -> tuple[list[Result], Path]:
    """Records demonstrations, trains `tiny` on them, and returns the evaluation results and a rollout video's path."""
    config = load_config("tiny", overrides)
    data = workdir / "data"
    video = workdir / "rollouts.mp4"
    hub.locate(config.model.text.encoder)  # If the hub is out of reach, say so before minutes of recording.
    resuming = read_record(RunFolder(workdir)) is not None
    for embodiment in _ROBOTS:
        folder = data / f"sim_{embodiment}"
        # More recordings would be other data, on which the run could never go on.
        if resuming and folder.exists() and (count := len(open_dataset(folder))) != demonstrations:
            raise LbmError(f"--demonstrations: {workdir} began with {count}. Repeat that, or name a new --workdir.")
        record(embodiment, "pick_place", demonstrations, folder)
    train(config, workdir, Access(data))
    return evaluate(workdir, Protocol(), Effort(episodes), film=video), video
