"""What training got through since the last line of the log, and how fast."""

import collections
import time
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from jax.experimental import multihost_utils

from lbm_jax.model.flops import Flops
from lbm_jax.robot.batch import Batch, Text


class Meter:
    def __init__(self, sources: Sequence[str], flops: Flops, peak_flops: float) -> None:
        self._sources, self._flops, self._peak_flops = sources, flops, peak_flops
        self.reset()

    def reset(self) -> None:
        self._drawn: collections.Counter[int] = collections.Counter()
        self._since, self._waited, self._operations, self._images, self._places = time.monotonic(), 0.0, 0, 0, 0

    def watch(self, batches: Iterable[tuple[Batch, Text]]) -> Iterator[tuple[Batch, Text]]:
        asked = time.monotonic()
        for batch, text in batches:
            self._waited += time.monotonic() - asked
            self._drawn.update(batch.source.tolist())
            self._operations += self._flops.of_step(batch, text)
            self._images += int((batch.observation.images.place >= 0).sum())
            self._places += batch.observation.images.camera.size
            yield batch, text
            asked = time.monotonic()

    def read(self) -> dict[str, float]:
        """Over all hosts. Each must call it, once its devices have finished."""
        seconds = time.monotonic() - self._since
        own = [
            self._waited,
            self._operations,
            self._images,
            self._places,
            *map(self._drawn.__getitem__, range(len(self._sources))),
        ]
        every = multihost_utils.process_allgather(np.array(own, np.float32)).astype(float)
        _, operations, images, places, *drawn = every.sum(axis=0).tolist()
        return {
            "samples_per_second": sum(drawn) / seconds,
            "flop_utilisation": operations / seconds / self._peak_flops,
            "data_wait": float(every[:, 0].max()) / seconds,  # The slowest host holds up the others.
            "real_images": images / places,
            **{f"share/{name}": count / sum(drawn) for name, count in zip(self._sources, drawn, strict=True)},
        }
