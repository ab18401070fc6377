"""Batches as a pure function of the seed, the mixture and the step."""

from collections.abc import Generator

import grain
import numpy as np
from jaxtyping import Float, Int

from lbm_jax.data import sampling
from lbm_jax.data.frames import Source, Subset
from lbm_jax.data.mixture import Mixture
from lbm_jax.errors import LbmError
from lbm_jax.robot.batch import Batch, Observation, Proprioception
from lbm_jax.robot.codec import Codec

_PREFETCHED = 8
_SMALLEST_SHARED = 2**16  # Bytes. Mapping shared memory for a smaller array costs more than sending it.


class Batches:
    """`shards` is the number of devices. It changes the order of a batch's rows, and not its samples."""

    def __init__(self, mixture: Mixture, codec: Codec, *, size: int, seed: int, shards: int = 1) -> None:
        self._mixture, self._codec, self._size, self._seed, self._shards = mixture, codec, size, seed, shards
        self._cameras = np.array([len(source.spec.cameras) for source in mixture.sources])
        rows = {"": 0}
        self._instruction_of = [_instruction_rows(source, rows) for source in mixture.sources]
        self.instructions = list(rows)

    def training(self, step: int) -> Batch:
        rng = np.random.default_rng([self._seed, 0, step])
        capacity = sampling.image_capacity(self._mixture.probabilities, self._cameras, self._size, self._shards)
        return self._build(self._mixture.probabilities, "training", capacity, rng)

    def held_out(self, source: int, number: int) -> Batch:
        """Held-out frames of one source, the same whatever the seed and the weights."""
        alone = np.eye(len(self._mixture.sources))[source]
        capacity = max(1, self._cameras.max() * self._size // self._shards)  # One shape for all the sources.
        return self._build(alone, "held_out", capacity, np.random.default_rng([0, 1, number]))

    def stream(self, start: int, stop: int, workers: int) -> Generator[Batch, None, None]:
        """The batches of steps `start` to `stop`, made ahead by `workers` processes, or by a thread if that is 0."""
        steps = grain.MapDataset.range(start, stop).map(self._training_or_error)
        threads = grain.ReadOptions(num_threads=0 if workers else 1, prefetch_buffer_size=0 if workers else _PREFETCHED)
        dataset = steps.to_iter_dataset(threads)
        if workers:
            options = grain.experimental.DatasetOptions(min_shm_size=_SMALLEST_SHARED)
            dataset = grain.experimental.WithOptionsIterDataset(dataset, options)
            dataset = dataset.mp_prefetch(grain.MultiprocessingOptions(workers, per_worker_buffer_size=2))
        batches = iter(dataset)
        try:
            for batch in batches:
                if isinstance(batch, str):
                    raise LbmError(batch)
                yield batch
        finally:
            batches.close()

    def _training_or_error(self, step: int) -> Batch | str:
        """Grain would bury the message of an exception under a worker's traceback."""
        try:
            return self.training(step)
        except LbmError as error:
            return str(error)

    def _build(
        self, probabilities: Float[np.ndarray, " sources"], subset: Subset, capacity: int, rng: np.random.Generator
    ) -> Batch:
        drawn = sampling.draw_sources(probabilities, self._cameras, self._size, rng.random())
        parts, pictures = [], []
        for number in dict.fromkeys(drawn.tolist()):
            source, name = self._mixture.sources[number], self._mixture.sources[number].embodiment.name
            frames = source.draw(subset, int((drawn == number).sum()), rng)
            state, actions, recorded = source.chunks(frames, self._codec.steps(name))
            padded = np.zeros((len(frames), self._codec.settings.horizon), bool)
            padded[:, : recorded.shape[1]] = recorded
            instruction = _choose_instruction(self._instruction_of[number][source.text_rows(frames)], rng)
            body, encoded = self._codec.encode_state(name, state), self._codec.encode_actions(name, actions, state)
            parts.append((instruction, encoded, padded, frames, *body))
            pictures += [source.pictures(frame) for frame in frames]

        draw = sampling.deal(self._size, self._shards)
        instruction, encoded, padded, frames, *rest = (np.concatenate(part)[draw] for part in zip(*parts, strict=True))
        images = self._codec.encode_images(
            [pictures[place] for place in draw],
            shards=self._shards,
            capacity=capacity,
            cameras=max(1, self._cameras.max()),
        )
        observation = Observation(Proprioception(*rest), images)
        return Batch(
            observation, instruction, encoded, padded, draw.astype(np.int32), drawn[draw].astype(np.int32), frames
        )


def _instruction_rows(source: Source, rows: dict[str, int]) -> Int[np.ndarray, " texts"]:
    """Adds the source's instructions to `rows`, and maps the rows of its own text table onto them."""
    texts = source.index.texts()
    mapped = np.zeros(len(texts), np.int32)
    for key in source.spec.language:
        for row in np.unique(source.index.column(key)):
            mapped[row] = rows.setdefault(texts[row].strip(), len(rows))
    return mapped


def _choose_instruction(
    alternatives: Int[np.ndarray, "batch alternatives"], rng: np.random.Generator
) -> Int[np.ndarray, " batch"]:
    """One of each sample's non-empty instructions, or 0 where it has none."""
    alternatives = np.concatenate([np.zeros((len(alternatives), 1), np.int32), alternatives], axis=1)
    best = np.argmax(rng.uniform(1, 2, alternatives.shape) * (alternatives > 0), axis=1)
    return alternatives[np.arange(len(alternatives)), best]
