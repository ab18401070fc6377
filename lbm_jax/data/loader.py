"""The loader: it makes the batch of a step as a pure function of the seed, the mixture and the step."""

import contextlib
import functools
import itertools
import re
import signal
from collections.abc import Generator, Iterator, Sequence

import grain
import numpy as np
from jaxtyping import Bool, Float, Int

from lbm_jax.data.buffers import Buffers, open_buffers
from lbm_jax.data.datasets.rlds.fetching import DecodedImages, StoredImage
from lbm_jax.data.mixture import Mixture
from lbm_jax.data.sources.selection import Subset
from lbm_jax.data.sources.source import Source
from lbm_jax.errors import JobError, LbmError
from lbm_jax.io.buckets import BucketPath
from lbm_jax.parallel import follow_parent
from lbm_jax.robot.batch import Batch, Observation, Proprioception
from lbm_jax.robot.codec import Codec

# At least one batch is made ahead, however large.
_PREFETCHED = 8
_PREFETCHED_BYTES = 2**30
_REMOTE_THREADS = 4  # Some batches wait for a bucket while another is decoded.
_SMALLEST_SHARED = 2**16  # Bytes. Mapping shared memory for a smaller array costs more than sending it.


def draw_sources(
    probabilities: Float[np.ndarray, " sources"], cameras: Int[np.ndarray, " sources"], size: int, offset: float
) -> Int[np.ndarray, " size"]:
    """Systematic sampling from one uniform `offset` in [0, 1): each count is within one of its expectation.

    Sources with more cameras come first. The count of all those with at least k cameras is then also within one of its
    expectation, which `image_capacity` relies on.
    """
    order = np.argsort(-cameras, kind="stable")
    order = order[probabilities[order] > 0]
    edges = np.cumsum(probabilities[order])[:-1] * size
    return order[np.searchsorted(edges, np.arange(size) + offset, side="right")]


def deal(size: int, shards: int) -> Int[np.ndarray, " size"]:
    """Each row's place in the draw. Shards take turns, and so get nearly equal numbers of images."""
    return np.arange(size).reshape(-1, shards).T.ravel()


def image_capacity(
    probabilities: Float[np.ndarray, "*cases sources"], cameras: Int[np.ndarray, " sources"], size: int, shards: int
) -> int:
    """The most images that any shard can be dealt. At least 1, so that the arrays are never empty.

    Of several cases, each number of cameras takes its worst.
    """
    capacity = 0
    cases = np.atleast_2d(probabilities)
    for count in range(1, cameras[cases.any(axis=0)].max() + 1):
        samples = min(size, int(size * cases[:, cameras >= count].sum(axis=1).max() + 1e-6) + 1)
        capacity += -(-samples // shards)
    return max(capacity, 1)


class Batches:
    """`shards` is devices times microbatches. It changes the order of a batch's rows, and not its samples.

    Every host makes the whole draw, which is cheap, and reads only the shards that are its `own`. The arrays also have
    capacity for the images of the probabilities in `widest`, so that the shapes need not depend on the weights.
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
    ) -> None:
        self._mixture = mixture
        self._codec = codec
        self._size = size
        self._seed = seed
        self._shards = shards
        self._own = np.array(range(shards) if own is None else own)
        self._cameras = np.array([len(source.spec.cameras) for source in mixture.sources])
        rows = {"": 0}
        self._instructions = [source.instructions(rows) for source in mixture.sources]
        self.instructions = list(rows)
        self._frames = 1 + codec.settings.history
        self._history_dropout = history_dropout
        capacities = [image_capacity(phase, self._cameras, size, shards) for phase in mixture.phases]
        if len(widest):
            capacities.append(image_capacity(np.array(widest), self._cameras, size, shards))
        self._capacity = codec.settings.image_frames * max(capacities)

    def training(self, step: int, pixels: np.ndarray | None = None) -> Batch:
        rng = np.random.default_rng([self._seed, 0, step])
        return self._build(self._mixture.probabilities(step), "training", 1, self._capacity, rng, pixels)

    def held_out(self, source: int, number: int, microbatches: int = 1) -> Batch:
        """Held-out frames of one source, the same whatever the seed and the weights, for one of a step's `microbatches`."""
        alone = np.eye(len(self._mixture.sources))[source]
        # One shape for all the sources.
        capacity = max(1, self._codec.settings.image_frames * self._cameras.max() * self._size // self._shards)
        return self._build(alone, "held_out", microbatches, capacity, np.random.default_rng([0, 1, number]))

    def stream(self, start: int, stop: int, workers: int) -> Generator[Batch, None, None]:
        """The batches of steps `start` to `stop`, made ahead by `workers` processes, or by a thread if that is 0."""
        side = self._codec.settings.image_size
        with open_buffers((len(self._own), self._capacity, side, side, 3), shared=workers > 0) as buffers:
            steps = grain.MapDataset.range(start, stop).map(functools.partial(self._in_buffer, buffers))
            with contextlib.closing(iter(self._prefetched(steps, workers))) as batches:
                for batch in _explaining_deaths(batches):
                    if isinstance(batch, LbmError):
                        raise batch
                    yield batch.with_pixels(buffers.receive(batch.observation.images.pixels))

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

    def _in_buffer(self, buffers: Buffers, step: int) -> Batch | LbmError:
        """With a ticket for its pixels. Grain would bury the message of an exception under a worker's traceback."""
        try:
            ticket, pixels = buffers.take()
            return self.training(step, pixels).with_pixels(ticket)
        except LbmError as error:
            return error

    def _build(
        self,
        probabilities: Float[np.ndarray, " sources"],
        subset: Subset,
        every: int,
        capacity: int,
        rng: np.random.Generator,
        pixels: np.ndarray | None = None,
    ) -> Batch:
        """Of one shard in `every`."""
        size = self._size // every
        shards = self._shards // every
        own = self._own[::every] // every
        drawn = draw_sources(probabilities, self._cameras, size, rng.random())
        draw = deal(size, shards).reshape(shards, -1)[own].ravel()
        is_own = np.isin(np.arange(size), draw)
        parts = []
        stored = []
        chunks = []
        for number in dict.fromkeys(drawn.tolist()):
            source = self._mixture.sources[number]
            name = self._mixture.sources[number].embodiment.name
            frames = source.draw(subset, int((drawn == number).sum()), rng)
            instruction = self._instructions[number].choose(frames, rng)
            chance = rng.random(len(frames)) if self._frames > 1 else np.ones(len(frames))
            remembers = chance >= self._history_dropout * (subset == "training")
            frames, instruction, remembers = (
                each[is_own[drawn == number]] for each in (frames, instruction, remembers)
            )
            if not len(frames):
                continue
            state, actions, recorded = source.chunks(frames, self._codec.steps(name))
            padded = np.zeros((len(frames), self._codec.settings.horizon), bool)
            padded[:, : recorded.shape[1]] = recorded
            body, seen = self._observe(source, frames, state, remembers)
            parts.append((instruction, padded, frames, *body))
            chunks.append((name, actions, state))
            stored += seen

        order = np.cumsum(is_own)[draw] - 1
        instruction, padded, frames, *rest = (np.concatenate(part)[order] for part in zip(*parts, strict=True))
        encoded = self._encode_actions(chunks)[order]
        images = self._codec.encode_images(
            DecodedImages([frame for place in order for frame in stored[place]]),
            shards=len(own),
            capacity=capacity,
            pixels=pixels,
            cameras=max(1, self._cameras.max()),
        )
        observation = Observation(Proprioception(*rest), images)
        return Batch(
            observation, instruction, encoded, padded, draw.astype(np.int32), drawn[draw].astype(np.int32), frames
        )

    def _encode_actions(
        self, chunks: list[tuple[str, Float[np.ndarray, "_ steps action"], Float[np.ndarray, "_ state"]]]
    ) -> Float[np.ndarray, "batch horizon padded"]:
        """One call for neighbouring sources of a robot, since a call costs more than a few samples in it."""
        encoded = []
        for name, group in itertools.groupby(chunks, lambda each: each[0]):
            _, actions, states = zip(*group, strict=True)
            encoded.append(self._codec.encode_actions(name, np.concatenate(actions), np.concatenate(states)))
        return np.concatenate(encoded)

    def _observe(
        self,
        source: Source,
        frames: Int[np.ndarray, " batch"],
        state: Float[np.ndarray, "batch state"],
        remembers: Bool[np.ndarray, " batch"],
    ) -> tuple[Proprioception, list[list[dict[str, StoredImage]]]]:
        """Each sample's states and images: now, and then ever earlier."""
        name = source.embodiment.name
        images = [[now] for now in source.real_images(frames)]
        if self._frames == 1:
            return self._codec.encode_state(name, state[:, None]), images
        history = source.history(frames, self._codec.history_steps(name))
        known = history.known & remembers[:, None]
        shown = known & self._codec.settings.history_images
        earlier = iter(source.real_images(history.frames[shown]))
        for row, age in np.ndindex(shown.shape):
            images[row].append(next(earlier) if shown[row, age] else {})
        states = np.concatenate([state[:, None], history.states], axis=1)
        return self._codec.encode_state(name, states, np.pad(known, ((0, 0), (1, 0)), constant_values=True)), images


def _start_worker(number: int, count: int) -> None:
    follow_parent()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Schedulers send it to every process, and the last steps need data.


def _explaining_deaths(batches: Iterator[Batch | LbmError]) -> Iterator[Batch | LbmError]:
    try:
        yield from batches
    except RuntimeError as error:
        if not (death := re.search(r"terminated unexpectedly with exit code (-?\d+)", str(error))):
            raise
        raise JobError(
            f"A loader worker died with status {death[1]}. If the host ran out of memory, lower --config.workers. "
            "Run the same command again to go on."
        ) from None
