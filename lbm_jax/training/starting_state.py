"""The state that a job starts from: a new one, a checkpoint, or a checkpoint of the run as it was before a change."""

from typing import Any

import jax
import numpy as np
import optax

from lbm_jax.model import transfer
from lbm_jax.model.params import Weights, is_by_path
from lbm_jax.progress import notice
from lbm_jax.training import sharding
from lbm_jax.training.checkpoints import Checkpoints, Stored
from lbm_jax.training.preparation import Prepared
from lbm_jax.training.run_record import Change, RunRecord
from lbm_jax.training.step import Hyperparameters, Trainer, TrainState


def starting_state(
    trainer: Trainer, record: RunRecord, prepared: Prepared, checkpoints: Checkpoints, step: int
) -> tuple[TrainState, Weights]:
    """Returns the train state at `step`, new or restored, and the frozen weights."""
    if prepared.base:
        trained = prepared.starting_weights()
        fresh = jax.device_get(trainer.random_rows(record.seed))
        weights = trained | transfer.carry_over(trained, prepared.base.manifest.layout, fresh, record.layout)
    else:
        weights = {} if step and not trainer.abstract_frozen else _pretrained(record)  # No checkpoint has frozen ones.
    frozen = sharding.from_host(trainer.rules.frozen(weights), trainer.abstract_frozen)
    if step:
        return _restored(trainer, record, checkpoints, step), frozen
    return trainer.initial_state(weights, Hyperparameters.of(record)), frozen


def _restored(trainer: Trainer, record: RunRecord, checkpoints: Checkpoints, step: int) -> TrainState:
    with checkpoints.reading(step) as stored:
        change = next((each for each in record.changes if each.step >= step), None)
        shapes = {path: weight.shape for path, weight in trainer.abstract_state.weights.items()}
        now = record.layout, record.image_encoder, shapes
        if change and (change.layout, change.image_encoder, stored.weight_shapes()) != now:
            return _carried_over(trainer, record, stored, change)
        return stored.restore(trainer.abstract_state)


def _carried_over(trainer: Trainer, record: RunRecord, stored: Stored, change: Change) -> TrainState:
    shapes = {path: jax.ShapeDtypeStruct(shape, np.float32) for path, shape in stored.weight_shapes().items()}
    like = jax.tree.map(lambda each: np.empty(each.shape, each.dtype), jax.eval_shape(trainer.state_of, shapes))
    trained = stored.restore(like)
    fresh = sharding.to_host(trainer.initial_state(_pretrained(record), Hyperparameters.of(record)))

    def kept(weights: Weights) -> Weights:
        replaced = change.image_encoder != record.image_encoder
        owns = trainer.skeleton.module.image_encoder.owns
        return {path: weight for path, weight in weights.items() if not (replaced and owns(path))}

    def carry(old: Any, new: Any) -> Any:
        if not is_by_path(old):
            return old
        return new | transfer.carry_over(kept(_unmasked(old)), change.layout, _unmasked(new), record.layout)

    if anew := transfer.misfits(kept(trained.weights), fresh.weights):
        notice(f"{len(anew)} of the {len(fresh.weights)} weight arrays start anew, such as {anew[0]}.")
    state = jax.tree.map(carry, trained, fresh, is_leaf=is_by_path)
    return sharding.from_host(state, trainer.abstract_state)


def _unmasked(moments: Weights) -> Weights:
    """Drops the placeholders that Muon's and AdamW's states have for each other's weights."""
    return {path: each for path, each in moments.items() if not isinstance(each, optax.MaskedNode)}


def _pretrained(record: RunRecord) -> Weights:
    return record.image_encoder.initial_weights(record.model) if record.image_encoder else {}
