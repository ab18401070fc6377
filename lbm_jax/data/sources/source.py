"""An opened source: its frames at random, in the embodiment's own terms."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from lbm_jax.data.datasets.base import Dataset, Feature, Split
from lbm_jax.data.datasets.formats import read_dataset
from lbm_jax.data.datasets.image_reader import StoredImage
from lbm_jax.data.datasets.index import Index
from lbm_jax.data.datasets.provenance import read_recording
from lbm_jax.data.sources import mapping
from lbm_jax.data.sources.access import Access
from lbm_jax.data.sources.columns import Columns, add_values, apply_transform
from lbm_jax.data.sources.curation import Decision, Review, applied_decisions, review_path
from lbm_jax.data.sources.envelope import measure_envelope
from lbm_jax.data.sources.filters import Filters
from lbm_jax.data.sources.language import Instructions
from lbm_jax.data.sources.placeholders import Placeholders
from lbm_jax.data.sources.repairs import non_finite_ends, repaired, summarise_repairs
from lbm_jax.data.sources.selection import Selection, Subset
from lbm_jax.data.sources.spec import CameraMapping, SourceSpec
from lbm_jax.errors import LbmError, suggest
from lbm_jax.io import plugins
from lbm_jax.io.schema import Key
from lbm_jax.io.storage import Location
from lbm_jax.progress import notice
from lbm_jax.robot import representation
from lbm_jax.robot.codec import RgbImage
from lbm_jax.robot.embodiment import Embodiment, ToneCurve
from lbm_jax.robot.envelope import Envelope

_RATE_TOLERANCE = 0.02
_NAMED_EPISODES = 8
_CAMERA_SAMPLE = 20_000


class Chunks(NamedTuple):
    """Holds states and their action chunks. `recorded` is false for steps past the episode's end."""

    state: Float[np.ndarray, "batch state"]
    actions: Float[np.ndarray, "batch steps action"]
    recorded: Bool[np.ndarray, "batch steps"]


@dataclasses.dataclass(frozen=True)
class View:
    """Turns a camera's decoded image into the one that the robot will send."""

    mapping: CameraMapping
    tone_curve: ToneCurve | None

    def __call__(self, pixels: np.ndarray) -> RgbImage:
        if self.tone_curve:
            pixels = self.tone_curve.apply(pixels)
        if self.mapping.channels == "bgr":
            pixels = pixels[..., ::-1]
        if self.mapping.flip:
            pixels = pixels[::-1] if self.mapping.flip == "vertical" else pixels[:, ::-1]
        return np.rot90(pixels, -self.mapping.turn // 90) if self.mapping.turn else pixels


class History(NamedTuple):
    """Holds earlier frames and their states. `known` is false before the episode's start, or if not finite."""

    frames: Int[np.ndarray, "batch history"]
    states: Float[np.ndarray, "batch history state"]
    known: Bool[np.ndarray, "batch history"]


@dataclasses.dataclass(frozen=True)
class PlannedSource:
    """Holds a source checked against its dataset's metadata. That check is quick, and indexing may take hours."""

    path: Path
    spec: SourceSpec
    embodiment: Embodiment
    split: Split
    decisions: tuple[Decision, ...]
    partial: bool

    @classmethod
    def load(cls, path: Path, access: Access) -> Self:
        """Reads a source's file, and checks it against its dataset's metadata."""
        spec = access.load_source(path)
        if access.every_frame:
            spec = spec.model_copy(update={"stride": 1})
        return cls.of(path, spec, spec.load_embodiment(path), access)

    @classmethod
    def of(cls, path: Path, spec: SourceSpec, embodiment: Embodiment, access: Access) -> Self:
        """Checks an already loaded source against its dataset's metadata."""
        if isinstance(folder := access.find(path, spec.dataset), str):
            raise LbmError(folder)
        dataset = open_dataset_of(path, spec, folder)
        for key, name in (("split", spec.split), ("held_out_split", spec.held_out_split)):
            if name and name not in dataset.splits:
                raise LbmError(f"{Key(path) / key}: the dataset has no split '{name}'. {suggest(name, dataset.splits)}")
        split = dataset.split(spec.split, partial=access.partial)
        _compare(path, "version", spec.expect.version, dataset.version)
        _compare(path, "episodes", spec.expect.episodes, sum(each.listed for each in dataset.splits.values()))
        if split.missing:
            notice(f"{path.stem}: using {sum(each.episodes for each in split.shards):,} of {split.listed:,} episodes.")
        if split.awaited:
            notice(f"{path.stem}: using {split.listed} of the import's {split.listed + split.awaited} episodes.")
        if not split.shards:
            raise LbmError(f"{path}: split: '{spec.split}' of {split.folder} has no episodes here. Name another split.")
        if spec.held_out_split:
            held_out = dataset.split(spec.held_out_split, partial=access.partial)
            split = dataclasses.replace(split, shards=split.shards + held_out.shards)
        decisions = () if access.unreviewed else applied_decisions(path, spec, dataset)
        planned = cls(path, spec, embodiment, as_mapped(split, spec), decisions, access.partial)
        planned._check()
        return planned

    def resolve(self, features: Mapping[str, Feature]) -> tuple[mapping.VectorMapping, mapping.VectorMapping]:
        """Returns the state's and the action's mappings, checked against `features`."""
        state = mapping.resolve(Key(self.path) / "state", self.spec.state, self.embodiment.state, features)
        return state, mapping.resolve(Key(self.path) / "action", self.spec.action, self.embodiment.action, features)

    def _check(self) -> None:
        file = Key(self.path)
        spec = self.spec
        features = self.split.step_features
        for camera, stored in spec.cameras.items():
            if camera not in self.embodiment.cameras:
                remedy = suggest(camera, self.embodiment.cameras)
                raise LbmError(f"{file / 'cameras' / camera}: the embodiment has no such camera. {remedy}")
            mapping.check_feature(file / "cameras" / camera, stored.key, "image", features)
            if features[stored.key].is_hdr and camera not in self.embodiment.tone_curves:
                raise LbmError(
                    f"{file / 'cameras' / camera}: '{stored.key}' has 16 bits. Give the embodiment a key such as "
                    f"tone_curves: {{{camera}: {{white: 4095, gamma: 2.2}}}}, with the value that is to be white."
                )
        for key in spec.language:
            mapping.check_feature(file / "language", key, "text", self.split.episode_features | features)
        if not spec.transform:  # Only running it shows what it adds.
            self.resolve(features)
        for field in self.embodiment.action:
            is_step = field.kind == "delta_pose" or (field.holds_by == "zero" and field.kind != "velocity")
            if is_step and spec.rate_hz not in (None, self.embodiment.rate_hz):
                raise LbmError(
                    f"{file / 'rate_hz'}: '{field.name}' is a step, whose size depends on the rate. Remove the key, "
                    f"and use an embodiment with rate_hz: {spec.rate_hz:g}."
                )
        if not isinstance(spec.embodiment, str):
            self._check_own_embodiment(file / "embodiment")

    def _check_own_embodiment(self, where: Key) -> None:
        """Checks the cameras and the rate of an embodiment that is written inside the source's file.

        One in a file of its own may serve other sources too, and so have other cameras and another rate.
        """
        used = {each.key for each in self.spec.cameras.values()}
        free = [key for key, each in self.split.step_features.items() if each.kind == "image" and key not in used]
        for camera in self.embodiment.cameras:
            if camera not in self.spec.cameras:
                remedy = f", or give it a feature under the file's 'cameras'. {suggest(camera, free)}" if free else "."
                raise LbmError(f"{where / 'cameras' / camera}: no image would reach this camera. Remove it{remedy}")
        recorded = self.split.rate_hz
        rate = self.embodiment.rate_hz
        if recorded and not self.spec.rate_hz and abs(rate / recorded - 1) > _RATE_TOLERANCE:
            raise LbmError(
                f"{where / 'rate_hz'}: the data was recorded at {recorded:g} Hz, not {rate:g}. Did you mean "
                f"{recorded:g}? To resample it, state the data's own rate_hz beside 'dataset'."
            )


class Source:
    """Reads states, action chunks and images from an indexed dataset, with its filters and review applied."""

    def __init__(self, planned: PlannedSource, held_elsewhere: Collection[int] = ()) -> None:
        path = planned.path
        spec = planned.spec
        self.name = path.stem
        self.path = path
        self.spec = spec
        self.embodiment = planned.embodiment
        self.rate_hz = spec.rate_hz or self.embodiment.rate_hz  # The rate at which the data was recorded.
        self.recording = read_recording(planned.split.folder)
        self.index = Index(planned.split)
        self.views = {name: View(each, self.embodiment.tone_curves.get(name)) for name, each in spec.cameras.items()}
        if not self.index.episode_starts[-1]:
            self._check_episodes(np.ones(planned.split.listed, bool), partial=False)
            raise LbmError(
                f"{path}: split: '{spec.split}' of {planned.split.folder} has no frames. Name another split."
            )
        self.review = Review(self.index, review_path(path, spec, planned.split.folder), planned.decisions)
        self.columns = Columns(self.index, self.review)
        if spec.transform:
            apply_transform(self.columns, spec.transform, path)
        if spec.values:
            add_values(self.columns, spec.values, path)
        self.state, self.action = (
            each.with_absolute_grippers(self.columns) for each in planned.resolve(self.columns.features)
        )
        self.filters = Filters(path, spec, self.embodiment, self.columns, self.action)
        self._check_episodes(self.filters.not_excluded(), planned.partial)
        if spec.trim_non_finite and (trims := non_finite_ends((self.state, self.action), self.columns)):
            self.review.trim(trims)
            notice(f"{self.name}: NaN or infinity is trimmed from the start or the end of {len(trims):,} episodes.")
        self.selection = Selection(self.index, spec, self.filters, held_elsewhere)
        if not self.frame_count("training"):
            causes = ", ".join([*self.selection.filtered_frames, "held_out"])
            raise LbmError(f"{path}: no frame is left to train on. Loosen one of: {causes}.")
        if not spec.keep_wild_values:
            self.state = repaired(self.state, self.columns)
            self.action = repaired(self.action, self.columns)
        used = np.concatenate([self.selection.episodes("training"), self.selection.episodes("held_out")])
        self.repairs = summarise_repairs({"state": self.state, "action": self.action}, self.columns, used)
        if self.repairs:
            notice(
                f"Warning: {path}: {self.repairs.example}. Such wild values ({self.repairs.total:,} in all) are "
                "replaced by the reading before them. If they are real, set keep_wild_values: true."
            )
        if not self.frame_count("held_out") and (self.selection.sides.held_out & ~self.review.accepted()).any():
            notice(f"Warning: {path}: held_out: the review leaves no held-out episode. To evaluate, hold out more.")
        if copies := int(self.selection.sides.unused.sum()):
            notice(f"{self.name}: {copies:,} episodes are unused, since another split or source has their copies.")
        if not (planned.split.missing or planned.split.awaited or self.review.cuts or copies):
            kept = self.episode_count("training") + (0 if spec.held_out_split else self.episode_count("held_out"))
            _compare(path, "kept_episodes", spec.expect.kept_episodes, kept)
        if (excluded := self.filters.excluded_numbers) and planned.split.origin_ids:
            notice(f"{self.name}: exclude leaves out {self.name_episodes(excluded)}.")

    def _check_episodes(self, wanted: Bool[np.ndarray, " episodes"], partial: bool) -> None:
        """Refuses the episodes that cannot be read, or names them if `partial` allows going without."""
        problems = {episode: why for episode, why in self.index.problems.items() if wanted[episode]}
        if not problems:
            return
        numbers = self.index.episode_numbers(np.array(list(problems))).tolist()
        first = f"{self.name_episodes(numbers)} cannot be used: {next(iter(problems.values()))}"
        if not partial:
            remedy = f"Add {numbers[:_NAMED_EPISODES]} to 'exclude', or pass --partial"
            raise LbmError(f"{self.path}: {first}. {remedy if self.index.episode_starts[-1] else 'None is left'}.")
        notice(f"{self.name}: {first}.")

    def origin_id(self, number: int) -> str | None:
        """Returns what the origin calls an episode of the source's split, unless the numbers are the same."""
        ids = self.index.split.origin_ids
        return ids[number] if number < len(ids) else None

    def name_episodes(self, numbers: Sequence[int]) -> str:
        """Names episodes of the source's split for a message, each with its id in the origin."""
        ids = {number: self.origin_id(number) for number in numbers[:_NAMED_EPISODES]}
        names = [f"{number} (origin {each})" if each else str(number) for number, each in ids.items()]
        more = f" and {len(numbers) - _NAMED_EPISODES:,} more" if len(numbers) > _NAMED_EPISODES else ""
        return f"episode{'s' * (len(numbers) > 1)} {', '.join(names)}{more}"

    def name_episode(self, episode: int) -> str:
        """Names an episode of the index for a message. It may be in the held-out split."""
        number = int(self.index.episode_numbers(np.array(episode)))
        split = self.index.split.shards[int(self.index.shard_of(np.array(episode)))].split
        return self.name_episodes([number]) if split == self.spec.split else f"episode {number} of the split '{split}'"

    @functools.cached_property
    def envelope(self) -> Envelope:
        """Returns what the robot did in the training episodes."""
        return measure_envelope(self)

    def digest(self) -> str:
        """Hashes the data and its review. The result is the same for every copy."""
        review = self.review.digest()
        return self.index.digest() + (f"+review.{review}" if review else "")

    def instructions(self, rows: dict[str, int] | None = None) -> Instructions:
        """Returns the source's instructions. `rows` is a table of texts to add them to, shared between sources."""
        return Instructions(self.index, self.spec, self.review, rows)

    def episode_count(self, subset: Subset) -> int:
        """Returns the number of kept episodes in the subset."""
        return len(self.selection.episodes(subset))

    def frame_count(self, subset: Subset) -> int:
        """Returns the number of kept frames in the subset."""
        return self.selection.frame_count(subset)

    def draw(self, subset: Subset, count: int, rng: np.random.Generator) -> Int[np.ndarray, " count"]:
        """Draws `count` frames of the subset, with replacement."""
        return self.selection.draw(subset, count, rng, self.spec.early_frames)

    def chunks(self, frames: Int[np.ndarray, " batch"], steps: int) -> Chunks:
        """Returns each frame's state and action chunk, at the embodiment's rate.

        A chunk may run on through frames that the filters let no chunk start at.
        """
        episodes = self.index.episode_of(frames)
        _, last = self.review.bounds(episodes)
        times = np.round(np.arange(steps) * self.rate_hz / self.embodiment.rate_hz, 6)
        before, after = (frames[:, None] + rounded(times).astype(int) for rounded in (np.floor, np.ceil))
        recorded = after <= last[:, None]
        state, last_state = self._finite(
            episodes, self.state.read(self.columns, np.stack([frames, last], axis=1))
        ).swapaxes(0, 1)
        actions = self._finite(episodes, self.action.read(self.columns, np.minimum(before, last[:, None])))
        if (times % 1).any():
            following = self._finite(episodes, self.action.read(self.columns, np.minimum(after, last[:, None])))
            actions = representation.interpolate_actions(self.embodiment, actions, following, times % 1)
        if not recorded.all():
            actions = representation.hold_after_end(self.embodiment, actions, recorded, last_state, self.envelope)
        return Chunks(state, actions, recorded)

    def last_command(self, frames: Int[np.ndarray, " batch"]) -> Float[np.ndarray, "batch action"]:
        """Returns the action before each frame. An episode's first frame gets its own."""
        before = np.maximum(frames - 1, self.review.bounds(self.index.episode_of(frames))[0])
        last, own = (self.action.read(self.columns, each) for each in (before, frames))
        return np.where(np.isfinite(last), last, own)

    def holding_still(self, frames: Int[np.ndarray, " batch"]) -> Float[np.ndarray, "batch action"]:
        """Returns the action that would keep the robot still at each frame."""
        state = self.state.read(self.columns, frames)
        return representation.hold_still(self.embodiment, self.last_command(frames), state, self.envelope)

    def history(self, frames: Int[np.ndarray, " batch"], steps: Sequence[int]) -> History:
        """Returns the frames and states that lie `steps` before each frame, counted at the embodiment's rate."""
        ratio = self.rate_hz / self.embodiment.rate_hz
        wanted = frames[:, None] - np.maximum(1, np.round(np.multiply(steps, ratio))).astype(int)
        earlier = np.maximum(wanted, self.review.bounds(self.index.episode_of(frames))[0][:, None])
        states = self.state.read(self.columns, earlier)
        finite = np.isfinite(states).all(axis=-1)  # Filters may have dropped a frame for that very reason.
        states = np.where(finite[..., None], states, self.state.read(self.columns, frames[:, None]))
        return History(earlier, states, finite & (earlier == wanted))

    def images(self, frames: Int[np.ndarray, " batch"]) -> list[dict[str, StoredImage]]:
        """Returns each frame's images by camera, unread."""
        cameras = {name: self.index.images(view.mapping.key, frames, view) for name, view in self.views.items()}
        return [{camera: each[row] for camera, each in cameras.items()} for row in range(len(frames))]

    @functools.cached_property
    def placeholders(self) -> Placeholders:
        """Returns the detector of all-black images. It covers no camera unless `mask_black` is set."""
        cameras = self.spec.cameras if self.spec.mask_black else {}
        return Placeholders(self.index, {camera: stored.key for camera, stored in cameras.items()})

    def real_images(self, frames: Int[np.ndarray, " batch"]) -> list[dict[str, StoredImage]]:
        """Returns each frame's images as the model gets them: without the placeholders of absent cameras."""
        images = self.images(frames)
        for camera in self.placeholders.cameras:
            for row in np.flatnonzero(self.placeholders.absent(camera, frames)):
                del images[row][camera]
        return images

    def camera_sets(self) -> tuple[tuple[str, ...], ...]:
        """Lists the sets of cameras that training frames commonly have."""
        if not self.placeholders.cameras:
            return (tuple(self.spec.cameras),)
        frames = self.selection.draw("training", _CAMERA_SAMPLE, np.random.default_rng(0), None)
        return self.placeholders.camera_sets(frames)

    def name_frame(self, frame: int) -> dict[str, str | int]:
        """Returns a frame's source, episode and step, numbered as `exclude` and `open_dataset` number episodes."""
        episode = self.index.episode_of(np.array(frame))
        number = self.index.episode_numbers(episode)
        start = self.index.episode_starts[episode]
        return {"source": self.name, "episode": int(number), "frame": int(frame - start)}

    def _finite(
        self, episodes: Int[np.ndarray, " batch"], values: Float[np.ndarray, "batch steps size"]
    ) -> Float[np.ndarray, "batch steps size"]:
        if not (finite := np.isfinite(values).all(axis=(1, 2))).all():
            raise LbmError(
                f"{self.path}: {self.name_episode(episodes[~finite][0])} of {self.index.split.folder} has NaN or "
                "infinity in its state or action. Add it to 'exclude'; `lbm data check` lists all such episodes."
            )
        return values


def open_dataset_of(path: Path, spec: SourceSpec, folder: Location) -> Dataset:
    """Lists the dataset of the source at `path`, in the format that it names or else in the one that it has."""
    return read_dataset(folder, spec.expect.version, spec.format and plugins.anchored(spec.format, path.parent))


def as_mapped(split: Split, spec: SourceSpec) -> Split:
    """Reads a tensor as text or as an image where the source takes it for one. Text is UTF-8, padded with zeros."""
    cameras = {each.key for each in spec.cameras.values()}
    features = dict(split.step_features)
    for key, feature in features.items():
        if key in spec.language and feature.kind == "tensor" and "int" in feature.dtype and len(feature.shape) == 1:
            features[key] = dataclasses.replace(feature, kind="text")
        elif key in cameras and feature.is_plainly_an_image:
            features[key] = dataclasses.replace(feature, kind="image", encoding=feature.encoding or "list")
    return dataclasses.replace(split, step_features=features)


def open_source(path: Path, access: Access | None = None) -> Source:
    """Loads, checks and indexes the source at `path`."""
    return Source(PlannedSource.load(path, access or Access()))


def _compare(path: Path, key: str, expected: object, found: object) -> None:
    if expected not in (None, found):
        notice(f"Warning: {path}: expect.{key} is {expected}, and this copy of the dataset has {found}.")
