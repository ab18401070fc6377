"""Measures each checkpoint on held-out episodes, and concludes which is best and whether the run overfits."""

import concurrent.futures
import itertools
import json
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Float, Int

from lbm_jax.data.sources.source import Source
from lbm_jax.io.buckets import BucketPath
from lbm_jax.model.params import Weights
from lbm_jax.parallel import usable_cores
from lbm_jax.policy.loading import Best
from lbm_jax.progress import notice
from lbm_jax.robot.batch import Batch
from lbm_jax.robot.codec import Codec
from lbm_jax.robot.metrics import mean_distances
from lbm_jax.training.config import TrainConfig
from lbm_jax.training.preparation import Prepared
from lbm_jax.training.run_record import RunRecord
from lbm_jax.training.step import Inputs, Trainer

LOSS = "held_out/loss"
# The measures of a whole mixture that may choose the best checkpoint. Lower is better in each.
MEASURES = LOSS, "held_out/sample_error", "held_out/median_error", "held_out/closest_error", "held_out/energy"
BEST_BY = "held_out/sample_error"  # benchmarks/checkpoint_ranking.py compares them.

_MAX_THREADS = 16
_DRAWS = 4  # Sampled chunks for each frame.
_STEPS_PER_SAMPLED_BATCH = 50  # Sampling a batch costs about two train steps, so this keeps it near 4% of a run.
_SHORTEST_INTERVAL = 100  # A run that saves more often samples nothing, unless `held_out_errors` asks.

Validations = dict[int, dict[str, float]]  # Lines of the metrics by step, without their null values.

_OVERFIT = 1.1  # A held-out loss of this many times its lowest counts as overfitting.
_WAITING_SHARE = 0.3
_WAITING_SECONDS = 5  # Less is a hiccup, or the start of the loader's workers.


def keep_held_out(prepared: Prepared, config: TrainConfig, microbatches: int) -> dict[tuple[int, int], Batch]:
    """Builds every source's held-out batches in parallel, by source and number. Their images wait on the disk."""

    def build(key: tuple[int, int]) -> Batch:
        batch = prepared.batches.held_out(*key, microbatches)
        pixels = batch.observation.images.pixels
        with tempfile.TemporaryFile() as file:
            file.write(pixels.data)
            file.flush()
            return batch.with_pixels(np.asarray(np.memmap(file, np.uint8, "r", shape=pixels.shape)))

    places = [place for place, source in enumerate(prepared.mixture.sources) if source.frame_count("held_out")]
    keys = list(itertools.product(places, range(config.held_out_batches)))
    with concurrent.futures.ThreadPoolExecutor(min(usable_cores(), _MAX_THREADS)) as threads:
        return dict(zip(keys, threads.map(build, keys), strict=True))


def validate(
    trainer: Trainer, weights: Weights, prepared: Prepared, config: TrainConfig, held_out: Callable[[int, int], Inputs]
) -> dict[str, float]:
    """Returns the held-out metrics of each source, and their mean by the mixture's final sampling weights.

    `held_out` gives a batch by source and number. Every process must call it.
    """
    mixture = prepared.mixture
    places = [place for place, source in enumerate(mixture.sources) if source.frame_count("held_out")]
    if not (places and config.held_out_batches):
        return {}
    repeated = _batches_to_repeat(config, len(places))
    values: dict[str, float] = {}
    measured = []
    for place in places:
        source = mixture.sources[place]
        losses = []
        predictions = []
        for number in range(config.held_out_batches):
            inputs = trainer.place(*held_out(place, number))
            losses.append(float(trainer.held_out_loss(weights, *inputs, number)))
            draws = _DRAWS if number < repeated else int(config.held_out_errors)
            seeds = [number + (draw << 20) for draw in range(draws)]
            if sampled := [jax.device_get(trainer.predict(weights, *inputs, seed)) for seed in seeds]:
                predictions.append((sampled[0][0], np.nan_to_num([chunks for _, chunks in sampled])))
        measures = {LOSS: float(np.mean(losses))}
        values[f"held_out_loss/{source.name}"] = measures[LOSS]
        if repeated:
            frames, chunks = zip(*predictions[:repeated], strict=True)
            measures |= sample_measures(source, prepared.codec, np.concatenate(frames), np.concatenate(chunks, axis=1))
        if config.held_out_errors:
            frames, chunks = zip(*((frames, chunks[0]) for frames, chunks in predictions), strict=True)
            values |= _errors(source, prepared.codec, np.concatenate(frames), np.concatenate(chunks))
        measured.append(measures)
    shares = mixture.phases[-1][places]
    shares = shares if shares.any() else None
    return values | {key: float(np.average([each[key] for each in measured], weights=shares)) for key in measured[0]}


def sample_measures(
    source: Source,
    codec: Codec,
    frames: Int[np.ndarray, " batch"],
    encoded: Float[np.ndarray, "draws batch horizon padded"],
) -> dict[str, float]:
    """Compares sampled with recorded chunks, by the mean absolute difference of their normalised values."""
    name = source.embodiment.name
    state, actions, recorded = source.chunks(frames, codec.steps(name))
    width = sum(field.encoded_size for field in source.embodiment.action)

    def normalised(chunks: Float[np.ndarray, "batch steps action"]) -> Float[np.ndarray, "batch steps width"]:
        return codec.encode_actions(name, chunks, state)[:, : recorded.shape[1], :width]

    def distance(first: np.ndarray, second: np.ndarray) -> Float[np.ndarray, "*draws batch"]:
        return np.abs(first - second).mean(axis=-1).mean(axis=-1, where=recorded)

    target = normalised(actions)
    samples = np.array([normalised(codec.decode_actions(name, each, state)) for each in encoded])
    errors = distance(samples, target)
    spread = np.mean([distance(*pair) for pair in itertools.combinations(samples, 2)])
    return {
        "held_out/sample_error": float(errors.mean()),
        "held_out/median_error": float(distance(np.median(samples, axis=0), target).mean()),
        "held_out/closest_error": float(errors.min(axis=0).mean()),
        # Unlike the errors, the energy score is lowest for the demonstrations' own distribution.
        "held_out/energy": float(errors.mean() - spread / 2),
    }


def _batches_to_repeat(config: TrainConfig, sources: int) -> int:
    """Counts the held-out batches of each source that are sampled `_DRAWS` times."""
    if config.save_every < _SHORTEST_INTERVAL and not config.held_out_errors:
        return 0
    affordable = config.save_every // (_STEPS_PER_SAMPLED_BATCH * _DRAWS * sources)
    return min(config.held_out_batches, max(1, affordable))


def _errors(
    source: Source, codec: Codec, frames: Int[np.ndarray, " batch"], encoded: Float[np.ndarray, "batch horizon padded"]
) -> dict[str, float]:
    state, actions, recorded = source.chunks(frames, codec.steps(source.embodiment.name))
    others = {
        "held_out_error": codec.decode_actions(source.embodiment.name, encoded, state),
        "hold_still_error": source.holding_still(frames)[:, None],
    }
    return {
        f"{kind}/{source.name}/{name}{f'_{units}' if units else ''}": distance
        for kind, other in others.items()
        for (name, units), distance in mean_distances(source.embodiment, actions, other, recorded).items()
    }


def read_validations(path: Path) -> Validations:
    """Reads the lines of `metrics.jsonl` that have a finite held-out loss. The last line may be half written."""
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    parsed = (json.loads(line) for line in lines if line.endswith("\n") and f'"{LOSS}"' in line)
    finite = ({key: value for key, value in line.items() if value is not None} for line in parsed)
    return {line["step"]: line for line in finite if LOSS in line}


def find_best(validations: Validations, record: RunRecord, kept: Collection[int]) -> Best | None:
    """Returns the `kept` step with the best held-out measure, or None if none was measured.

    A step from before a change of the data or the model is only a last resort.
    """
    lines = {step: line for step, line in validations.items() if step in kept}
    lines = _since_the_last_change(lines, record) or lines
    if not lines:
        return None
    measure = BEST_BY if all(BEST_BY in line for line in lines.values()) else LOSS
    step = min(lines, key=lambda step: lines[step][measure])
    return Best(step=step, measure=measure, value=lines[step][measure])


class Warnings:
    """Warns of slow data loading and of overfitting, each at most once in a job."""

    def __init__(self, record: RunRecord, sources: Sequence[Source], start: int) -> None:
        self._record = record
        self._sources = sources
        self._start = start
        self._step = start
        self._waited = 0.0
        self._seconds = 0.0
        self._said: set[str] = set()

    def check_waiting(self, step: int, values: Mapping[str, float]) -> None:
        """Warns if training waits too much for data. Call it with each line of the metrics.

        It judges every interval in which the waits add up to `_WAITING_SECONDS`.
        """
        if "data_wait" not in values:
            return
        seconds = (step - self._step) * self._record.batch_size / values["samples_per_second"]
        is_first = self._step == self._start  # That line includes the loader's start.
        self._step = step
        if is_first:
            return
        self._seconds += seconds
        self._waited += seconds * values["data_wait"]
        if self._waited < _WAITING_SECONDS:
            return
        if (share := self._waited / self._seconds) > _WAITING_SHARE:
            self._say("waiting", f"training waits for data {share:.0%} of the time. {self._loader_remedy()}")
        self._waited = self._seconds = 0.0

    def check_overfitting(self, validations: Validations) -> None:
        """Warns if the held-out loss has risen well above its lowest while the training loss fell."""
        lines = {
            step: line for step, line in _since_the_last_change(validations, self._record).items() if "loss" in line
        }
        if not lines:
            return
        now = lines[max(lines)]
        lowest = min(lines.values(), key=lambda line: line[LOSS])
        if now[LOSS] > _OVERFIT * lowest[LOSS] and now["loss"] < lowest["loss"]:
            self._say(
                "overfitting",
                f"the run overfits. From step {lowest['step']} to {now['step']} the training loss fell, and the "
                f"held-out loss rose from {lowest[LOSS]:.3g} to {now[LOSS]:.3g}. More episodes would help. The policy "
                "may still improve in closed loop, so try the last step as well as `--step best`.",
            )

    def _loader_remedy(self) -> str:
        size = self._record.model.image.size
        for source in self._sources:
            for camera in source.spec.cameras.values():
                height, width, *_ = source.index.split.step_features[camera.key].shape or (None, None)
                if height and width and min(height, width) > 1.5 * size:
                    return (
                        f"The images of {source.name} are {width} x {height}, and the model sees {size} px. Import "
                        f"them with `--size {size}`, or copy the dataset with `lbm data resize --size {size}`."
                    )
        is_remote = any(isinstance(source.index.split.folder, BucketPath) for source in self._sources)
        place = "out of its bucket" if is_remote else "to a faster disk"
        return f"Raise --config.workers above {self._record.workers} if CPUs are idle, or copy the data {place}."

    def _say(self, kind: str, text: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            notice(f"Warning: {text}")


def _since_the_last_change(validations: Validations, record: RunRecord) -> Validations:
    """Leaves out the steps up to an allowed change, which were measured with other statistics or data."""
    changed = max((change.step for change in record.changes), default=0)
    return {step: line for step, line in validations.items() if step > changed}
