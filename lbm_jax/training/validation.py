"""What each checkpoint's line of metrics says of the held-out episodes."""

import itertools
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Float, Int

from lbm_jax.data.frames import Source
from lbm_jax.model.weights import Weights
from lbm_jax.robot.accuracy import mean_distances
from lbm_jax.robot.batch import Batch
from lbm_jax.robot.codec import Codec
from lbm_jax.training.config import TrainConfig
from lbm_jax.training.preparation import Prepared
from lbm_jax.training.step import Inputs, Trainer

LOSS = "held_out/loss"
# The measures of a whole mixture that may choose the best checkpoint. Lower is better in each.
MEASURES = LOSS, "held_out/sample_error", "held_out/median_error", "held_out/closest_error", "held_out/energy"
BEST_BY = "held_out/sample_error"  # benchmarks/checkpoint_ranking.py compares them.

_DRAWS = 4  # Sampled chunks for each frame.
_STEPS_PER_SAMPLED_BATCH = 50  # Sampling a batch costs about two train steps, so this keeps it near 4% of a run.
_SHORTEST_INTERVAL = 100  # A run that saves more often samples nothing, unless `held_out_errors` asks.


def validate(
    trainer: Trainer, weights: Weights, prepared: Prepared, config: TrainConfig, with_text: Callable[[Batch], Inputs]
) -> dict[str, float]:
    """Measures each source, and the mixture with its last weights. Every process must call it."""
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
            inputs = trainer.place(*with_text(prepared.batches.held_out(place, number, trainer.passes)))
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
