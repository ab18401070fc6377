"""The order of training samples: it is well mixed, and yet a host can read its images in long runs.

A source's frames are cut into blocks of equal probability, which are shuffled anew for each epoch. Each place in the
global batch is a stream. It holds a window of blocks, takes a frame from one after the other, and replaces a block once
it has drawn all of its frames. So only one host reads a block in an epoch, and a large source's rows share no block.
"""

import bisect
import functools
import math
import zlib
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from lbm_jax.data.mixture import Mixture, source_spans

BLOCK_FRAMES = 64
WINDOW = 8  # The blocks that a stream holds at once.

_SPARSEST = 8  # The most frames that a block is read for, for each draw.
_RAREST = 1e-9  # Rounding may give a source a place that its span does not reach.


class Block(NamedTuple):
    """Identifies a run of a source's consecutive training frames."""

    source: int
    number: int


class Draw(NamedTuple):
    """Holds one place's sample at one step."""

    block: Block
    quantile: float  # Of the source's distribution over its frames.
    expires: int  # The step by which the block has left this place's window.


class Streams:
    """Gives each place's frame as a pure function of the seed, the mixture and the step."""

    def __init__(self, mixture: Mixture, size: int, seed: int, block_frames: int) -> None:
        self._mixture = mixture
        self._seed = seed
        self._block_frames = block_frames
        self._spans = [source_spans(phase, mixture.cameras, size).tolist() for phase in mixture.phases]
        self._blocks = [max(1, round(source.frame_count("training") / block_frames)) for source in mixture.sources]

    def draw(self, step: int, source: int, place: int) -> Draw:
        """Returns the sample of a place that has this source at this step."""
        phase = bisect.bisect_right(self._mixture.phase_starts, step) - 1
        phase_start = self._mixture.phase_starts[phase]
        first, end = self._spans[phase][source]
        stream = max(0, place - math.floor(first))
        streams = max(1, math.ceil(end) - math.floor(first))
        # A place at the edge of a source's span has that source only at some steps, and so keeps its blocks longer.
        share = max(_RAREST, min(end, place + 1) - max(first, place))
        lifetime = round(self._block_frames / share)

        turn, within_turn = divmod(step - phase_start, WINDOW)
        rotation = zlib.crc32(f"{self._seed} {place} {turn}".encode()) >> 8
        slot = (within_turn + rotation) % WINDOW * streams + stream
        slots = WINDOW * streams
        # The slots start at different ages, so that the window changes gradually.
        generation, age = divmod(turn + slot * lifetime // slots, lifetime)
        ticket = generation * slots + slot

        key = self._seed, source, phase
        epoch, within_epoch = divmod(ticket, self._blocks[source])
        number = int(_block_order(key, epoch, self._blocks[source])[within_epoch])
        within_block = _frame_order(key, ticket, self._block_frames)[age % self._block_frames]
        expires = phase_start + (turn + lifetime - age) * WINDOW
        return Draw(Block(source, number), (number + within_block) / self._blocks[source], expires)

    def frames_of(self, block: Block) -> Int[np.ndarray, " frames"]:
        """Returns every frame that may be drawn from a block."""
        first, last = self._bounds(block)
        return self._mixture.sources[block.source].selection.frames("training", np.arange(first, last + 1))

    def is_sparse(self, block: Block) -> bool:
        """Tells whether a block's frames have such low weights that it is not worth reading whole."""
        spec = self._mixture.sources[block.source].spec
        if not (spec.frame_weights or spec.early_frames):
            return False
        first, last = self._bounds(block)
        return last - first > _SPARSEST * self._block_frames

    def _bounds(self, block: Block) -> list[int]:
        quantiles = np.array([block.number, block.number + 1]) / self._blocks[block.source]
        return self._mixture.sources[block.source].selection.positions_at(quantiles).tolist()


@functools.lru_cache(maxsize=256)
def _block_order(key: tuple[int, ...], epoch: int, blocks: int) -> Int[np.ndarray, " blocks"]:
    return np.random.default_rng([*key, 3, epoch]).permutation(np.arange(blocks, dtype=np.int32))


@functools.lru_cache(maxsize=8192)
def _frame_order(key: tuple[int, ...], ticket: int, frames: int) -> Float[np.ndarray, " frames"]:
    """Returns evenly spaced points in [0, 1), shuffled."""
    rng = np.random.default_rng([*key, 4, ticket])
    return (rng.permutation(frames) + rng.random()) / frames
