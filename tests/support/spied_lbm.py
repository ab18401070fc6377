"""`lbm`, which also writes down the samples that this process gave its devices, and may take its time over a step."""

import json
import os
import sys
import time
import zlib
from types import SimpleNamespace


def describe(batch, row):
    images = batch.observation.images
    shard, places = row // (len(batch.draw) // len(images.pixels)), images.place[row]
    content = images.pixels[shard, places[places >= 0]].tobytes() + batch.actions[row].tobytes()
    numbers = batch.draw, batch.source, batch.frame, batch.instruction
    return [*(int(each[row]) for each in numbers), zlib.crc32(content)]


if __name__ == "__main__":
    from jax._src import compiler

    from lbm_jax.cli.main import main
    from lbm_jax.io import locks
    from lbm_jax.training.loop import Meter

    # JAX keeps only process 0's compiled code. On a CPU each has its own, and every job of the tests would compile.
    compiler.distributed = SimpleNamespace(global_state=SimpleNamespace(process_id=0, client=None))
    if os.environ.get("SHORT_LEASE"):  # Each restart would wait half a minute for the killed job's lock.
        locks.RENEWAL_SECONDS, locks.EXPIRY_SECONDS = 1.0, 3.0
    watch = Meter.watch

    def spied(meter, batches):
        for batch, text in watch(meter, batches):
            with open(os.environ["SAMPLES_FILE"], "a") as file:
                print(json.dumps([describe(batch, row) for row in range(len(batch.draw))]), file=file)
            time.sleep(float(os.environ["STEP_SECONDS"]))
            yield batch, text

    Meter.watch = spied
    sys.exit(main())
