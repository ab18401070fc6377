"""What each checkpoint's line of metrics says of the held-out episodes."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from lbm_jax.data.frames import Source
from lbm_jax.model.weights import Weights
from lbm_jax.robot.accuracy import mean_distances
from lbm_jax.robot.batch import Batch
from lbm_jax.robot.codec import Codec
from lbm_jax.training.config import TrainConfig
from lbm_jax.training.preparation import Prepared
from lbm_jax.training.step import Inputs, Trainer


def validate(
    trainer: Trainer, weights: Weights, prepared: Prepared, config: TrainConfig, with_text: Callable[[Batch], Inputs]
) -> dict[str, float]:
    """Every process must call it."""
    values: dict[str, float] = {}
    for place, source in enumerate(prepared.mixture.sources):
        losses, predictions = [], []
        for number in range(config.held_out_batches if source.frame_count("held_out") else 0):
            inputs = trainer.place(*with_text(prepared.batches.held_out(place, number, trainer.passes)))
            losses.append(float(trainer.held_out_loss(weights, *inputs, number)))
            if config.held_out_errors:
                predictions.append(jax.device_get(trainer.predict(weights, *inputs, number)))
        if losses:
            values[f"held_out_loss/{source.name}"] = float(np.mean(losses))
        if predictions:
            values |= _errors(source, prepared.codec, predictions)
    return values


def _errors(source: Source, codec: Codec, predictions: Sequence[tuple[np.ndarray, np.ndarray]]) -> dict[str, float]:
    frames, encoded = map(np.concatenate, zip(*predictions, strict=True))
    state, actions, recorded = source.chunks(frames, codec.steps(source.embodiment.name))
    others = {
        "held_out_error": codec.decode_actions(source.embodiment.name, np.nan_to_num(encoded), state),
        "hold_still_error": source.holding_still(frames)[:, None],
    }
    return {
        f"{kind}/{source.name}/{name}{f'_{units}' if units else ''}": distance
        for kind, other in others.items()
        for (name, units), distance in mean_distances(source.embodiment, actions, other, recorded).items()
    }
