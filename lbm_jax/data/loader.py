"""The loader: it makes the batch of a step as a pure function of the seed, the mixture and the step."""

import abc
import contextlib
import functools
import itertools
import re
import signal
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import grain
import numpy as np
from jaxtyping import Bool, Float, Int

from lbm_jax.data.buffers import Buffers, Ticket, open_buffers
from lbm_jax.data.datasets.image_reader import StoredImage, read_images
from lbm_jax.data.datasets.table import Table
from lbm_jax.data.frame_cache import cache_frames
from lbm_jax.data.mixture import Mixture, deal, draw_sources, image_capacity
from lbm_jax.data.sources.selection import Subset
from lbm_jax.data.sources.source import Source
from lbm_jax.errors import JobError, LbmError, in_users_code
from lbm_jax.io import plugins
from lbm_jax.io.buckets import BucketPath
from lbm_jax.parallel import follow_parent
from lbm_jax.robot.batch import Batch, Observation, Proprioception
from lbm_jax.robot.codec import Codec, RgbImage, resize
from lbm_jax.robot.embodiment import Embodiment

# At least one batch is made ahead, however large.
_PREFETCHED = 8
_PREFETCHED_BYTES = 2**30
_REMOTE_THREADS = 4  # Some batches wait for a bucket while another is decoded.
_SMALLEST_SHARED = 2**16  # Bytes. Mapping shared memory for a smaller array costs more than sending it.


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


class _Delivery(NamedTuple):
    """Carries a worker's batch or its error. Grain would bury an exception's message under the worker's traceback."""

    batch: Batch | None = None  # Its pixels are in the buffer of the ticket.
    ticket: Ticket | None = None
    error: LbmError | None = None


class Batches:
    """Draws frames from the sources, reads them, and has the codec normalise and pad them.

    `shards` is devices times microbatches. It changes the order of a batch's rows, and not its samples. Every host
    makes the whole draw, which is cheap, and reads only its `own` shards. The arrays also have capacity for the
    images of the probabilities in `widest`, so that the shapes need not depend on the weights.
    """

    def __init__(
        self,
        mixture: Mixture,
        codec: Codec,
        *,
        size: int,
        seed: int,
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
        self._cameras = np.array([len(source.spec.cameras) for source in mixture.sources])
        self._cached: dict[str, Table] = {}
        rows = {"": 0}
        self._instructions = [source.instructions(rows) for source in mixture.sources]
        self.instructions = list(rows)
        cases = [*mixture.phases, *([np.array(widest)] if len(widest) else [])]
        self._capacity = codec.settings.image_frames * max(
            image_capacity(each, self._cameras, size, shards) for each in cases
        )

    def training(self, step: int, pixels: np.ndarray | None = None) -> Batch:
        """Returns the batch of a step. `pixels` is an array to write its images into."""
        rng = np.random.default_rng([self._seed, 0, step])
        return self._build(self._mixture.probabilities(step), step, 1, self._capacity, rng, pixels)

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

    def stream(self, start: int, stop: int, workers: int) -> Generator[Batch, None, None]:
        """Yields the batches of steps `start` to `stop`, made ahead by `workers` processes, or for 0 by a thread."""
        side = self._codec.settings.image_size
        with open_buffers((len(self._own), self._capacity, side, side, 3), shared=workers > 0) as buffers:
            steps = grain.MapDataset.range(start, stop).map(functools.partial(self._deliver, buffers))
            with contextlib.closing(iter(self._prefetched(steps, workers))) as deliveries:
                for batch, ticket, error in _explaining_deaths(deliveries):
                    if error:
                        raise error
                    assert batch
                    assert ticket
                    yield batch.with_pixels(buffers.receive(ticket))

    def _prefetched(self, steps: grain.MapDataset, workers: int) -> grain.IterDataset:
        remote = any(isinstance(source.index.split.folder, BucketPath) for source in self._mixture.sources)
        size = len(self._own) * self._capacity * 3 * self._codec.settings.image_size**2
        ahead = min(_PREFETCHED, max(1, _PREFETCHED_BYTES // size))
        threads = min(_REMOTE_THREADS, ahead) if remote else 0
        if not workers:
            return steps.to_iter_dataset(grain.ReadOptions(max(1, threads), ahead))
        dataset = grain.experimental.WithOptionsIterDataset(
            steps.to_iter_dataset(grain.ReadOptions(threads, threads)),
            grain.experimental.DatasetOptions(min_shm_size=_SMALLEST_SHARED),
        )
        options = grain.MultiprocessingOptions(workers, per_worker_buffer_size=min(2, ahead))
        return dataset.mp_prefetch(options, worker_init_fn=_start_worker)

    def _deliver(self, buffers: Buffers, step: int) -> _Delivery:
        try:
            ticket, pixels = buffers.take()
            return _Delivery(self.training(step, pixels).with_pixels(None), ticket)
        except LbmError as error:
            return _Delivery(error=error)

    def _build(
        self,
        probabilities: Float[np.ndarray, " sources"],
        step: int | None,
        every: int,
        capacity: int,
        rng: np.random.Generator,
        pixels: np.ndarray | None = None,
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
            if part := self._draw(number, "held_out" if step is None else "training", wanted, rng):
                if self._transform and step is not None:
                    places = np.flatnonzero(sources == number)[wanted].tolist()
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
        self, number: int, subset: Subset, wanted: Bool[np.ndarray, " drawn"], rng: np.random.Generator
    ) -> _Drawn | None:
        """Draws all of a source's samples, so that `rng` is the same on every host, and reads the `wanted` ones."""
        source = self._mixture.sources[number]
        name = source.embodiment.name
        settings = self._codec.settings
        frames = source.draw(subset, len(wanted), rng)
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


def _start_worker(number: int, count: int) -> None:
    follow_parent()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Schedulers send it to every process, and the last steps need data.


def _explaining_deaths(deliveries: Iterator[_Delivery]) -> Iterator[_Delivery]:
    try:
        yield from deliveries
    except RuntimeError as error:
        if not (death := re.search(r"terminated unexpectedly with exit code (-?\d+)", str(error))):
            raise
        raise JobError(
            f"A loader worker died with status {death[1]}. If the host ran out of memory, lower --config.workers. "
            "Run the same command again to go on."
        ) from None
