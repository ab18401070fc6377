"""The usual way to train on RLDS: whole episodes through tf.data, into a shuffle buffer of encoded frames.

`loader.py` runs it in an environment of its own. For each line `SAMPLES ANTIALIAS` that it reads, it draws so
many samples, and answers. It parses only the features that it uses, bypasses TFDS, works on whole episodes,
uses TensorFlow's fast JPEG transform, and does not keep the order.
"""

import json
import resource
import sys
import time

import tensorflow as tf

BUFFER, BATCH, HORIZON, SIZE, CAMERAS = 100_000, 32, 48, 224, ("primary", "wrist")


def frames_of(record):
    kinds = dict.fromkeys((*CAMERAS, "text"), tf.string) | dict.fromkeys(("state", "action"), tf.float32)
    lists = {f"steps/{key}": tf.io.FixedLenSequenceFeature([], kind, allow_missing=True) for key, kind in kinds.items()}
    steps = {key.removeprefix("steps/"): value for key, value in tf.io.parse_single_example(record, lists).items()}
    state, action = (tf.clip_by_value(tf.reshape(steps[key], [-1, 7]) / 2, -1.5, 1.5) for key in ("state", "action"))
    count = tf.shape(action)[0]
    window = tf.range(count)[:, None] + tf.range(HORIZON)
    return steps | {
        "state": state,
        "action": tf.gather(action, tf.minimum(window, count - 1)),
        "recorded": window < count,
    }


def main(pattern):
    started, antialias = time.monotonic(), tf.Variable(True)

    def image(content):
        pixels = tf.io.decode_jpeg(content, 3, dct_method="INTEGER_FAST")
        resized = tf.cond(
            antialias,
            lambda: tf.image.resize(pixels, (SIZE, SIZE), "bilinear", antialias=True),
            lambda: tf.image.resize(pixels, (SIZE, SIZE), "bilinear"),
        )
        return tf.cast(resized, tf.uint8)

    parallel = {"num_parallel_calls": tf.data.AUTOTUNE, "deterministic": False}
    options = tf.data.Options()
    options.threading.max_intra_op_parallelism = 1
    dataset = (
        tf.data.Dataset.list_files(pattern)
        .repeat()
        .interleave(tf.data.TFRecordDataset, cycle_length=4, **parallel)
        .map(frames_of, **parallel)
        .unbatch()
        .shuffle(BUFFER)
        .map(lambda frame: frame | {camera: image(frame[camera]) for camera in CAMERAS}, **parallel)
        .batch(BATCH, drop_remainder=True)
        .prefetch(2)
        .with_options(options)
    )
    batches = iter(dataset)
    next(batches)
    print(json.dumps({"first_batch_seconds": time.monotonic() - started}), flush=True)
    for line in sys.stdin:
        samples, smooth = map(int, line.split())
        antialias.assign(bool(smooth))
        for _ in range(samples // BATCH):
            next(batches)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(json.dumps({"peak_bytes": peak}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
