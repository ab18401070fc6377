"""The loader: it makes the batch of a step as a pure function of the seed, the mixture and the step."""

import abc
import contextlib
import functools
import itertools
import shutil
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from lbm_jax.data.block_cache import BlockCache, prefetching
from lbm_jax.data.datasets.image_reader import StoredImage, read_images
from lbm_jax.data.datasets.table import Table
from lbm_jax.data.frame_cache import cache_frames
from lbm_jax.data.mixture import Mixture, deal, draw_sources, image_capacity
from lbm_jax.data.sources.selection import Subset
from lbm_jax.data.sources.source import Source
from lbm_jax.data.streams import BLOCK_FRAMES, WINDOW, Block, Streams
from lbm_jax.data.workers import BATCHES_PER_WORKER, made_ahead
from lbm_jax.errors import LbmError, in_users_code
from lbm_jax.io import atomic, plugins
from lbm_jax.io.buckets import BucketPath
from lbm_jax.robot.batch import Batch, Observation, Proprioception
from lbm_jax.robot.codec import Codec, RgbImage, resize
from lbm_jax.robot.embodiment import Embodiment

_REMOTE_THREADS = 4  # Without blocks, some batches wait for a bucket while another is decoded.
_STEPS_FETCHED_AHEAD = 64  # Beyond those that the workers are building.


class Sample(NamedTuple):
    """Holds one training sample in the robot's own terms, before it is normalised."""

    source: str
    embodiment: Embodiment
    images: list[dict[str, RgbImage]]  # By camera, at the model's size: now, and then ever earlier.
    states: Float[np.ndarray, "frames state"]  # In the same order.
    actions: Float[np.ndarray, "steps action"]


class SampleTransform(plugins.Picklable, abc.ABC):
    """Changes each training sample. A user subclasses it, and names it in the config as `sample_transform`."""

    @abc.abstractmethod
    def __call__(self, sample: Sample, rng: np.random.Generator) -> Sample:
        """Returns a sample of the same shapes. Take all randomness from `rng`, so that a resumed run is the same."""


class _Drawn(NamedTuple):
    """Holds some samples of one source."""

    embodiment: str
    frames: Int[np.ndarray, " batch"]
    instruction: Int[np.ndarray, " batch"]
    images: list[list[dict[str, StoredImage | RgbImage]]]  # By sample and frame. An array has the model's size.
    states: Float[np.ndarray, "batch frames state"]
    known: Bool[np.ndarray, "batch frames"]
    actions: Float[np.ndarray, "batch steps action"]
    recorded: Bool[np.ndarray, "batch steps"]


class Batches:
    """Draws frames from the sources, reads them, and has the codec normalise and pad them.

    `shards` is devices times microbatches. It changes the order of a batch's rows, and not its samples. Every host
    makes the whole draw, which is cheap, and reads only its `own` shards. The arrays also have capacity for the
    images of the probabilities in `widest`, so that the shapes need not depend on the weights. `block_frames` is the
    length of the runs in which training frames are drawn. With 1, each draw is independent.
    """

    def __init__(
        self,
        mixture: Mixture,
        codec: Codec,
        *,
        size: int,
        seed: int,
        block_frames: int = BLOCK_FRAMES,
        shards: int = 1,
        own: Sequence[int] | None = None,
        history_dropout: float = 0,
        widest: Sequence[Float[np.ndarray, " sources"]] = (),
        transform: SampleTransform | None = None,
    ) -> None:
        self._mixture = mixture
        self._codec = codec
        self._size = size
        self._seed = seed
        self._shards = shards
        self._own = np.array(range(shards) if own is None else own)
        self._history_dropout = history_dropout
        self._transform = transform
        self._cameras = mixture.cameras
        self._streams = Streams(mixture, size, seed, block_frames) if block_frames > 1 else None
        self._cached: dict[str, Table] = {}
        rows = {"": 0}
        self._instructions = [source.instructions(rows) for source in mixture.sources]
        self.instructions = list(rows)
        cases = [*mixture.phases, *([np.array(widest)] if len(widest) else [])]
        self._capacity = codec.settings.image_frames * max(
            image_capacity(each, self._cameras, size, shards) for each in cases
        )

    def training(self, step: int, pixels: np.ndarray | None = None, blocks: BlockCache | None = None) -> Batch:
        """Returns the batch of a step. `pixels` is an array to write its images into, and `blocks` has their copies."""
        return self._build(self._mixture.probabilities(step), step, 1, self._capacity, self._rng(step), pixels, blocks)

    def held_out(self, source: int, number: int, microbatches: int = 1) -> Batch:
        """Returns one microbatch of a source's held-out frames. It is the same whatever the seed and the weights."""
        alone = np.eye(len(self._mixture.sources))[source]
        # One shape for all the sources.
        capacity = max(1, self._codec.settings.image_frames * self._cameras.max() * self._size // self._shards)
        return self._build(alone, None, microbatches, capacity, np.random.default_rng([0, 1, number]))

    def cache_frames(self, steps: range, limit: float) -> None:
        """Caches up to `limit` bytes of images at the model's size, if that pays off over these steps."""
        images = len(steps) * self._size * self._codec.settings.image_frames * len(self._own) / self._shards
        draws = images * self._mixture.mean_probabilities(steps.stop)
        self._cached = cache_frames(self._mixture.sources, draws.tolist(), self._codec.settings, limit)

    def stream(self, start: int, stop: int, workers: int, kept_bytes: float = 0) -> Generator[Batch, None, None]:
        """Yields the batches of steps `start` to `stop`, made ahead by `workers` processes, or for 0 by a thread.

        Images in a bucket are copied to the host's disk a block at a time, and up to `kept_bytes` of them stay there.
        """
        settings = self._codec.settings
        steps = range(start, stop)
        pixels = len(self._own), self._capacity, settings.image_size, settings.image_size, 3
        remote = {
            number: source
            for number, source in enumerate(self._mixture.sources)
            if isinstance(source.index.split.folder, BucketPath) and source.name not in self._cached
        }
        if not (remote and self._streams):
            yield from made_ahead(self.training, steps, pixels, workers, _REMOTE_THREADS if remote else 0)
            return
        history = {
            number: self._codec.history_steps(source.embodiment.name) if settings.image_frames > 1 else ()
            for number, source in remote.items()
        }
        ahead = _STEPS_FETCHED_AHEAD + BATCHES_PER_WORKER * workers
        with contextlib.ExitStack() as stack:
            blocks = BlockCache(stack.enter_context(atomic.temporary_folder("blocks")), self._streams, remote, history)
            limit = min(kept_bytes, shutil.disk_usage(blocks.folder).free / 16)  # Eight processes may share the disk.
            prefetcher = stack.enter_context(prefetching(blocks, limit))
            for step in steps[:ahead]:
                prefetcher.want(self._own_blocks(blocks, step))
            batches = made_ahead(functools.partial(self.training, blocks=blocks), steps, pixels, workers)
            for step, batch in enumerate(stack.enter_context(contextlib.closing(batches)), start):
                if step + ahead < stop:
                    prefetcher.want(self._own_blocks(blocks, step + ahead))
                if step % WINDOW == 0:
                    prefetcher.reach(step)
                yield batch

    def _rng(self, step: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, 0, step])

    def _own_blocks(self, blocks: BlockCache, step: int) -> Iterator[tuple[Block, int]]:
        """Yields each block that this process reads from a bucket for a step, and the step at which it expires."""
        sources = draw_sources(self._mixture.probabilities(step), self._cameras, self._size, self._rng(step).random())
        for place in deal(self._size, self._shards).reshape(self._shards, -1)[self._own].ravel().tolist():
            if (source := int(sources[place])) in blocks.sources:
                draw = blocks.streams.draw(step, source, place)
                yield draw.block, draw.expires

    def _build(
        self,
        probabilities: Float[np.ndarray, " sources"],
        step: int | None,
        every: int,
        capacity: int,
        rng: np.random.Generator,
        pixels: np.ndarray | None = None,
        blocks: BlockCache | None = None,
    ) -> Batch:
        """Builds a training step's batch, or a held-out one if `step` is None. Only one shard in `every` is made."""
        size = self._size // every
        shards = self._shards // every
        own = self._own[::every] // every
        sources = draw_sources(probabilities, self._cameras, size, rng.random())
        draw = deal(size, shards).reshape(shards, -1)[own].ravel()
        is_own = np.isin(np.arange(size), draw)
        parts = []
        for number in dict.fromkeys(sources.tolist()):
            wanted = is_own[sources == number]
            places = np.flatnonzero(sources == number)[wanted].tolist()
            if part := self._draw(number, step, wanted, places, rng, blocks):
                if self._transform and step is not None:
                    self._apply_transform(number, part, [[self._seed, 2, step, place] for place in places])
                parts.append(part)

        order = np.cumsum(is_own)[draw] - 1
        stored = [sample for part in parts for sample in part.images]
        samples = [frame for place in order for frame in stored[place]]
        cameras = max(1, self._cameras.max())
        images, places = self._codec.pack_images(
            samples, shards=len(own), capacity=capacity, cameras=cameras, pixels=pixels
        )
        for number, image in self._read([image for sample in samples for image in sample.values()]):
            images.pixels[places[number]] = image
        # Neighbouring sources of a robot are encoded together, since a call costs more than a few samples in it.
        encoded = [
            self._encode(name, list(group)) for name, group in itertools.groupby(parts, lambda each: each.embodiment)
        ]
        instruction, actions, recorded, frames, *body = (
            np.concatenate(each)[order] for each in zip(*encoded, strict=True)
        )
        observation = Observation(Proprioception(*body), images)
        return Batch(
            observation, instruction, actions, recorded, draw.astype(np.int32), sources[draw].astype(np.int32), frames
        )

    def _draw(
        self,
        number: int,
        step: int | None,
        wanted: Bool[np.ndarray, " drawn"],
        places: Sequence[int],
        rng: np.random.Generator,
        blocks: BlockCache | None,
    ) -> _Drawn | None:
        """Reads the `wanted` ones of a source's samples, which have those `places` in the batch.

        It takes from `rng` for all of them, so that it stays the same on every host.
        """
        source = self._mixture.sources[number]
        name = source.embodiment.name
        settings = self._codec.settings
        subset: Subset = "held_out" if step is None else "training"
        draws = []
        if step is None or not self._streams:
            frames = source.draw(subset, len(wanted), rng)
        else:
            draws = [self._streams.draw(step, number, place) for place in places]
            positions = source.selection.positions_at(np.array([draw.quantile for draw in draws]))
            frames = np.zeros(len(wanted), np.int64)
            frames[wanted] = source.selection.frames(subset, positions)
        instruction = self._instructions[number].choose(frames, rng)[wanted]
        chance = rng.random(len(frames)) if settings.history else np.ones(len(frames))
        has_history = (chance >= self._history_dropout * (subset == "training"))[wanted]
        frames = frames[wanted]
        if not len(frames):
            return None
        state, actions, recorded = source.chunks(frames, self._codec.steps(name))
        images = [[now] for now in self._images(source, frames)]
        states = state[:, None]
        known = np.ones((len(frames), 1), bool)
        if settings.history:
            history = source.history(frames, self._codec.history_steps(name))
            states = np.concatenate([states, history.states], axis=1)
            known = np.concatenate([known, history.known & has_history[:, None]], axis=1)
            shown = known[:, 1:] & settings.history_images
            earlier = iter(self._images(source, history.frames[shown]))
            for row, age in np.ndindex(shown.shape):
                images[row].append(next(earlier) if shown[row, age] else {})
        if blocks and number in blocks.sources:
            for sample, draw in zip(images, draws, strict=True):
                read = None if blocks.streams.is_sparse(draw.block) else functools.partial(blocks.read, draw.block)
                sample[:] = [{camera: each._replace(read=read) for camera, each in frame.items()} for frame in sample]
        return _Drawn(name, frames, instruction, images, states, known, actions, recorded)

    def _images(self, source: Source, frames: Int[np.ndarray, " batch"]) -> list[dict[str, Any]]:
        samples = source.real_images(frames)
        if (cached := self._cached.get(source.name)) is None:
            return samples
        return [
            {camera: cached[camera][frame] for camera in sample} for sample, frame in zip(samples, frames, strict=True)
        ]

    def _read(self, images: Sequence[StoredImage | RgbImage]) -> Iterator[tuple[int, RgbImage]]:
        """Yields each image's place among `images`, and its pixels at the model's size."""
        unread = {place: image for place, image in enumerate(images) if isinstance(image, StoredImage)}
        yield from ((place, image) for place, image in enumerate(images) if isinstance(image, np.ndarray))
        places = list(unread)
        for number, pixels in read_images(list(unread.values())):
            yield places[number], resize(pixels, self._codec.settings)

    def _apply_transform(self, number: int, part: _Drawn, seeds: Sequence[Sequence[int]]) -> None:
        assert self._transform
        source = self._mixture.sources[number]
        decoded = dict(self._read([image for sample in part.images for frame in sample for image in frame.values()]))
        pixels = (decoded[place].copy() for place in range(len(decoded)))
        for row, seed in enumerate(seeds):
            images = [{camera: next(pixels) for camera in frame} for frame in part.images[row]]
            before = Sample(source.name, source.embodiment, images, part.states[row], part.actions[row])
            shapes = _shapes(before)
            try:
                after = self._transform(before, np.random.default_rng(seed))
                is_alike = _shapes(after) == shapes
            except Exception as error:  # The user's own code may raise anything.
                file = type(self._transform).__call__.__code__.co_filename
                raise LbmError(f"sample_transform: {in_users_code(file, error)}. Correct it.") from None
            if not is_alike:
                raise LbmError("sample_transform: it changed a camera, a shape or an image's type. Keep those.")
            part.images[row] = [dict(frame) for frame in after.images]
            part.states[row] = after.states
            part.actions[row] = after.actions

    def _encode(self, name: str, parts: Sequence[_Drawn]) -> tuple[np.ndarray, ...]:
        """Normalises samples of one robot, and returns their instructions, actions, mask, frames and proprioception."""

        def joined(field: str) -> np.ndarray:
            return np.concatenate([getattr(part, field) for part in parts])

        states = joined("states")
        actions = self._codec.encode_actions(name, joined("actions"), states[:, 0])
        recorded = np.zeros(actions.shape[:2], bool)
        recorded[:, : self._codec.steps(name)] = joined("recorded")
        body = self._codec.encode_state(name, states, joined("known"))
        return joined("instruction"), actions, recorded, joined("frames"), *body


def _shapes(sample: Sample) -> object:
    images = [{camera: (image.shape, image.dtype) for camera, image in frame.items()} for frame in sample.images]
    return images, sample.states.shape, sample.actions.shape
