"""An opened source: its frames at random, in the embodiment's own terms."""

from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from lbm_jax.data import mapping
from lbm_jax.data.index import Index
from lbm_jax.data.metadata import read_split
from lbm_jax.data.provenance import read_recording
from lbm_jax.data.source import SourceSpec
from lbm_jax.errors import LbmError, suggest
from lbm_jax.files.documents import load_yaml
from lbm_jax.files.paths import local_path
from lbm_jax.robot import representation
from lbm_jax.robot.embodiment import load_embodiment

Subset = Literal["training", "held_out"]


class Chunks(NamedTuple):
    state: Float[np.ndarray, "batch state"]
    actions: Float[np.ndarray, "batch steps action"]
    recorded: Bool[np.ndarray, "batch steps"]


class Source:
    def __init__(self, path: Path, data_root: Path | None) -> None:
        self.name, self.path = path.stem, path
        self.spec = spec = load_yaml(path, SourceSpec)
        self.embodiment = embodiment = load_embodiment(spec.embodiment, named_in=path)
        split = read_split(_find_dataset(path, spec.dataset, data_root), spec.split)
        features = split.step_features
        for camera, stored in spec.cameras.items():
            if camera not in embodiment.cameras:
                remedy = suggest(camera, embodiment.cameras)
                raise LbmError(f"{path}: cameras.{camera}: the embodiment has no such camera. {remedy}")
            mapping.check_feature(f"{path}: cameras.{camera}", stored.key, "image", features)
        for key in spec.language:
            mapping.check_feature(f"{path}: language", key, "text", features)
        self._state = mapping.resolve(f"{path}: state", spec.state, embodiment.state, features)
        self._action = mapping.resolve(f"{path}: action", spec.action, embodiment.action, features)
        self.recording = read_recording(split.folder)
        self.index = Index(split)

        lengths = np.diff(self.index.episode_starts)
        episodes = np.flatnonzero(lengths)
        # Evenly spaced and starting with the first, so that a dataset can grow without any episode changing sides.
        held_out = (np.diff(np.ceil(np.arange(len(episodes) + 1) * spec.held_out - 1e-9)) > 0) & (len(episodes) > 1)
        self._episodes = {"training": episodes[~held_out], "held_out": episodes[held_out]}
        self._ends = {subset: np.cumsum(lengths[chosen]) for subset, chosen in self._episodes.items()}
        if not len(episodes):
            raise LbmError(f"{path}: split: '{spec.split}' of {split.folder} has no frames. Name another split.")

    def episode_count(self, subset: Subset) -> int:
        return len(self._episodes[subset])

    def frame_count(self, subset: Subset) -> int:
        return int(self._ends[subset][-1]) if self.episode_count(subset) else 0

    def frames(self, subset: Subset, positions: Int[np.ndarray, " batch"]) -> Int[np.ndarray, " batch"]:
        """The frames at `positions`, which count through `subset` alone."""
        which = np.searchsorted(self._ends[subset], positions, side="right")
        return self.index.episode_starts[self._episodes[subset][which] + 1] - (self._ends[subset][which] - positions)

    def draw(self, subset: Subset, count: int, rng: np.random.Generator) -> Int[np.ndarray, " count"]:
        """Independent draws: uniform over frames, but for the share of early ones."""
        frames = self.frames(subset, rng.integers(self.frame_count(subset), size=count))
        if early := self.spec.early_frames:
            episodes = rng.choice(self._episodes[subset], count)
            starts, ends = self.index.episode_starts[episodes], self.index.episode_starts[episodes + 1]
            early_frames = rng.integers(starts, np.minimum(starts + early.count, ends))
            frames = np.where(rng.random(count) < early.share, early_frames, frames)
        return frames

    def chunks(self, frames: Int[np.ndarray, " batch"], steps: int) -> Chunks:
        starts = self.index.episode_starts
        episodes = np.searchsorted(starts, frames, side="right") - 1
        last = starts[episodes + 1] - 1
        window = frames[:, None] + np.arange(steps)
        recorded = window <= last[:, None]
        state, last_state = self._state.read(self.index, np.stack([frames, last]))
        actions = self._action.read(self.index, np.minimum(window, last[:, None]))
        if not recorded.all():
            actions = representation.hold_after_end(self.embodiment, actions, recorded, last_state)
        finite = np.isfinite(state).all(axis=1) & np.isfinite(actions).all(axis=(1, 2))
        if not finite.all():
            raise LbmError(
                f"{self.path}: episode {episodes[~finite][0]} of {self.index.split.folder} has NaN or infinity in its "
                "state or action. Repair the episode, or leave that feature out of the embodiment."
            )
        return Chunks(state, actions, recorded)

    def pictures(self, frame: int) -> dict[str, UInt8[np.ndarray, "height width 3"]]:
        return {
            camera: self.index.picture(stored.key, frame)[..., :: -1 if stored.channels == "bgr" else 1]
            for camera, stored in self.spec.cameras.items()
        }

    def text_rows(self, frames: Int[np.ndarray, " batch"]) -> Int[np.ndarray, "batch alternatives"]:
        """Each frame's instructions, as rows of the index's text table."""
        columns = [self.index.column(key)[frames] for key in self.spec.language]
        return np.array(columns, np.int32).reshape(len(columns), len(frames)).T


def _find_dataset(source: Path, dataset: str, data_root: Path | None) -> Path:
    """`./` and `../` start at the source file, and other relative paths at the data root."""
    beside_source = dataset.startswith(("./", "../")) or dataset in (".", "..")
    path = local_path(dataset, f"{source}: dataset: ")
    folder = (source.parent if beside_source else data_root or Path()) / path
    if folder.is_dir():
        return folder
    remedy = "Correct the path"
    if not beside_source and not path.is_absolute():
        remedy = f"Download or record it, and pass --data-root with the folder that holds {dataset}"
    raise LbmError(f"{source}: dataset: there is no folder {folder.absolute()}. {remedy}.")
