"""Learns a value from rollouts' outcomes: the chance of success, discounted by the time until it comes.

A simulator's rewards count too, by their rank. They grade each near miss, of which there are far more than successes.

A network that has seen an episode can remember how it ended, and would then find no advantage in any of its steps. So
the episodes are dealt to several folds, and each is judged by a network that was trained on the others.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, PRNGKeyArray
from scipy import signal

from lbm_jax.practice.experience import Outcomes

_FOLDS = 4
_HIDDEN = 128
_BATCH = 256
_ITERATIONS = 12  # The targets are computed anew for each.
_STEPS = 250  # In one iteration.
_PREDICTED_AT_ONCE = 8192
_LEARNING_RATE = 2e-3
_WEIGHT_DECAY = 0.3
_FEATURE_NOISE = 0.1  # In standard deviations of each feature.
_DISCOUNT_HORIZON = 0.5  # A success that is this many times the median one's duration away counts 1/e.
_REWARD_LEVELS = 32
_REWARD_WORTH = 0.5  # The highest reward in every step is worth this much of a success at once.
_TRACE_SECONDS = 1.6  # The time constant of TD(lambda)'s trace, which is a chunk's duration.

Layers = list[tuple[Array, Array]]


class Judgement(NamedTuple):
    """Holds each frame's value, from 0 to 1, and how much better than that its next seconds went."""

    values: Float[np.ndarray, " frames"]
    advantages: Float[np.ndarray, " frames"]
    explained: float  # The share of the discounted returns' variance that the values explain.


def lambda_returns(
    values: Float[np.ndarray, " frames"],
    ends: Bool[np.ndarray, " frames"],
    gains: Float[np.ndarray, " frames"],
    discounts: Float[np.ndarray, " frames"],
    traces: Float[np.ndarray, " frames"],
) -> Float[np.ndarray, " frames"]:
    """Returns TD(lambda)'s target for each frame. The discount and the trace are per step, and fixed in an episode.

    `gains` is what each step earns. At an end, it is all that is still to come.
    """
    returns = gains + np.where(ends, 0, discounts * (1 - traces) * np.roll(values, -1))
    for first, end in itertools.pairwise([0, *np.flatnonzero(ends) + 1]):
        decay = discounts[first] * traces[first]
        returns[first:end] = signal.lfilter([1], [1, -decay], returns[first:end][::-1])[::-1]
    return returns


def reward_levels(rewards: Float[np.ndarray, " frames"]) -> Bool[np.ndarray, "frames levels"]:
    """Tells which quantiles each reward exceeds. So no scale matters, and common rewards are told apart best."""
    known = rewards[np.isfinite(rewards)]
    levels = np.quantile(known, np.arange(_REWARD_LEVELS) / _REWARD_LEVELS) if len(known) else []
    return rewards[:, None] > np.unique(levels)


def judge(
    features: Float[np.ndarray, "frames features"], parts: Sequence[Outcomes], rates_hz: Sequence[float], seed: int
) -> Judgement:
    """Fits the value to several sources' frames, joined end to end. It needs two episodes, and one success."""
    levels = reward_levels(np.concatenate([each.rewards for each in parts]))
    features = np.hstack([features, levels])
    timed_out = np.concatenate([each.timed_out for each in parts])
    ends = np.concatenate([each.ends for each in parts])
    succeeded = np.concatenate([each.succeeded for each in parts])
    episodes = np.cumsum(np.concatenate([np.diff(each.episodes, prepend=-1) != 0 for each in parts])) - 1
    seconds = np.repeat(1 / np.array(rates_hz), [len(each.frames) for each in parts])
    usual_seconds = np.median(np.bincount(episodes, seconds)[episodes[succeeded]])
    discounts = np.exp(-seconds / (_DISCOUNT_HORIZON * usual_seconds))
    traces = np.exp(-seconds / _TRACE_SECONDS)
    worth = _REWARD_WORTH * levels.sum(axis=1) / max(1, levels.shape[1])
    gains = np.where(ends, succeeded, (1 - discounts) * np.roll(worth, -1))

    rng = np.random.default_rng(seed)
    folds = (rng.permutation(episodes[-1] + 1) % _FOLDS)[episodes]
    others = [np.flatnonzero(folds != fold) for fold in range(_FOLDS)]
    sample = features[rng.integers(len(features), size=_PREDICTED_AT_ONCE)].astype(np.float32)
    networks = _Networks(sample.mean(axis=0), sample.std(axis=0), seed)
    values = np.zeros(len(ends))
    outcomes = targets = lambda_returns(values, ends, gains + timed_out * worth, discounts, np.ones(len(ends)))
    for _ in range(_ITERATIONS):
        for _ in range(_STEPS):
            rows = np.stack([rng.choice(each, _BATCH) for each in others])
            networks.learn(features[rows], targets[rows])
        for fold in range(_FOLDS):
            values[folds == fold] = networks.predict(fold, features[folds == fold])
        # No policy sees the clock, so the moves before a time limit are no worse for it.
        targets = lambda_returns(values, ends, gains + timed_out * values, discounts, traces)
    explained = 1 - np.mean(np.square(outcomes - values)) / max(outcomes.var(), 1e-12)
    return Judgement(values.astype(np.float32), (targets - values).astype(np.float32), float(explained))


class _Networks:
    """Trains one small MLP for each fold, all at once."""

    def __init__(self, mean: Float[np.ndarray, " features"], spread: Float[np.ndarray, " features"], seed: int) -> None:
        self._mean = mean
        self._spread = np.maximum(spread, 0.01 * spread.mean() + 1e-6)
        self._key, *keys = jax.random.split(jax.random.key(seed), 4)
        sizes = itertools.pairwise((len(mean), _HIDDEN, _HIDDEN, 1))
        self._layers: Layers = [
            (jax.random.normal(key, (_FOLDS, inputs, outputs)) * inputs**-0.5, jnp.zeros((_FOLDS, 1, outputs)))
            for key, (inputs, outputs) in zip(keys, sizes, strict=True)
        ]
        schedule = optax.cosine_decay_schedule(_LEARNING_RATE, _ITERATIONS * _STEPS)
        self._optimizer = optax.adamw(schedule, weight_decay=_WEIGHT_DECAY)
        self._state = self._optimizer.init(self._layers)
        self._step = jax.jit(self._take_step)
        self._values = jax.jit(lambda layers, features: jax.nn.sigmoid(_logits(layers, self._scaled(features))))

    def learn(
        self, features: Float[np.ndarray, "folds batch features"], targets: Float[np.ndarray, "folds batch"]
    ) -> None:
        self._layers, self._state, self._key = self._step(self._layers, self._state, self._key, features, targets)

    def predict(self, fold: int, features: Float[np.ndarray, "frames features"]) -> Float[np.ndarray, " frames"]:
        layers = jax.tree.map(lambda each: each[fold], self._layers)
        padded = np.pad(features, ((0, -len(features) % _PREDICTED_AT_ONCE), (0, 0)))
        blocks = padded.reshape(-1, _PREDICTED_AT_ONCE, padded.shape[1])
        return np.ravel([self._values(layers, block) for block in blocks])[: len(features)]

    def _scaled(self, features: Float[Array, "*batch features"]) -> Float[Array, "*batch features"]:
        return (features.astype(jnp.float32) - self._mean) / self._spread

    def _take_step(
        self,
        layers: Layers,
        state: Any,
        key: PRNGKeyArray,
        features: Float[Array, "folds batch features"],
        targets: Float[Array, "folds batch"],
    ) -> tuple[Any, Any, PRNGKeyArray]:
        key, noise_key = jax.random.split(key)
        inputs = self._scaled(features) + _FEATURE_NOISE * jax.random.normal(noise_key, features.shape[1:])
        gradients = jax.grad(lambda each: optax.sigmoid_binary_cross_entropy(_logits(each, inputs), targets).mean())
        updates, state = self._optimizer.update(gradients(layers), state, layers)
        return optax.apply_updates(layers, updates), state, key


def _logits(layers: Layers, hidden: Float[Array, "*batch features"]) -> Float[Array, "*batch"]:
    for kernel, bias in layers[:-1]:
        hidden = jax.nn.relu(hidden @ kernel + bias)
    kernel, bias = layers[-1]
    return (hidden @ kernel + bias)[..., 0]
