"""The training state, and the one jitted, sharded step that advances it."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from lbm_jax.model import transfer
from lbm_jax.model.augmentation import augment
from lbm_jax.model.base import BaseNetwork
from lbm_jax.model.layers.stack import stacked_kernels
from lbm_jax.model.objectives import make_objective
from lbm_jax.model.params import Skeleton, Weights
from lbm_jax.robot.batch import Batch, Text
from lbm_jax.training import sharding
from lbm_jax.training.config import TrainConfig
from lbm_jax.training.optimizer import make_optimizer, make_schedule
from lbm_jax.training.parameter_rules import ParameterRules, Rule

Inputs = tuple[Batch, Text]
_Weights = tuple[Weights, Weights]  # The trained ones, and the frozen ones.
Metrics = dict[str, Float[Array, ""]]
# The loss, a mark for each sample of the global batch whose own loss is not finite, and the gradients.
_Gradients = tuple[tuple[Float[Array, ""], Float[Array, " batch"]], Weights]


class TrainState(NamedTuple):
    """Holds all that a checkpoint stores. A policy is made from `ema`."""

    step: Int[Array, ""]  # The number of steps so far.
    weights: Weights  # Only those that are trained.
    ema: Weights
    optimizer: optax.OptState


class Outcome(NamedTuple):
    """Holds a train step's results for the whole batch, on every host."""

    metrics: Metrics
    applied: Bool[Array, ""]  # False if the loss or a gradient was not finite.
    source: Int[Array, " batch"]
    frame: Int[Array, " batch"]
    non_finite: Bool[Array, " batch"]  # True where the sample's own loss is not finite.


class Hyperparameters(NamedTuple):
    """Holds the config keys that are arguments of the compiled code, so that runs which differ in them share it."""

    seed: int
    learning_rate: float

    @classmethod
    def of(cls, config: TrainConfig) -> Self:
        """Returns the config's seed and peak learning rate."""
        return cls(config.seed, config.optimizer.learning_rate)


class Trainer:
    """Compiles the train step: augmentation, the loss, gradient accumulation, the optimizer and the EMA.

    `initial_state(weights)` returns a `TrainState`. `step(state, *place(batch, text))` returns the next one and an
    `Outcome`, and uses up the state that it is given. If any weights are frozen, `step` takes `rules.frozen(weights)`
    next. `tuning` has a fine-tune's parameter rules.
    """

    def __init__(
        self, skeleton: Skeleton[BaseNetwork], config: TrainConfig, mesh: Mesh, tuning: Sequence[Rule] = ()
    ) -> None:
        self.skeleton = skeleton
        self._config = config
        self._mesh = mesh
        self.rules = ParameterRules.of(skeleton, config, tuning)
        self.objective = make_objective(config.model, config.flow)
        self.microbatches = sharding.count_microbatches(mesh.size, config.batch_size, config.microbatch)
        whole = {path: jax.ShapeDtypeStruct(shape, jnp.float32) for path, shape in skeleton.shapes.items()}
        self.abstract_state = sharding.placed(mesh, jax.eval_shape(self._initial_state))
        self._abstract_network = sharding.placed(mesh, whole)
        self.abstract_frozen = self.rules.frozen(self._abstract_network)
        self._abstract_weights = self.abstract_state.weights, self.abstract_frozen
        self._stacked = stacked_kernels(skeleton)
        shardings = jax.tree.map(lambda each: each.sharding, self.abstract_state)
        self.initial_state = jax.jit(self._initial_state, out_shardings=shardings)
        self.random_rows = jax.jit(self._random_rows)
        everywhere = NamedSharding(mesh, PartitionSpec())
        self.step = jax.jit(self._step, out_shardings=(shardings, everywhere), donate_argnums=0)
        self.held_out_loss = jax.jit(self._held_out_loss)
        self.predict = jax.jit(self._predict, out_shardings=everywhere)

    def place(self, batch: Batch, text: Text) -> tuple[Batch, Text]:
        """Puts a batch and its text on the devices. Each process gives the rows of its own."""
        return jax.make_array_from_process_local_data(sharding.batch_sharding(self._mesh), (batch, text))

    def state_of(self, weights: Weights) -> TrainState:
        """Returns the train state at step 0 for these trained weights."""
        optimizer = make_optimizer(self._config.optimizer, optax.constant_schedule(0), self.rules.decays)
        return TrainState(jnp.zeros((), jnp.int32), weights, weights, optimizer.init(weights))

    def random_frozen(self) -> Weights:
        """Returns random values for the frozen weights, on the devices. They serve to time a step."""
        shardings = jax.tree.map(lambda each: each.sharding, self.abstract_frozen)
        return jax.jit(lambda: self.rules.frozen(self._random_weights(0)), out_shardings=shardings)()

    def _random_weights(self, seed: int) -> Weights:
        return self.skeleton.initial_weights(jax.random.split(jax.random.key(seed))[0])

    def _random_rows(self, seed: int) -> Weights:
        """Returns random values for the weights that a new robot adds rows to."""
        return {path: each for path, each in self._random_weights(seed).items() if transfer.has_rows(path)}

    def _initial_state(
        self, pretrained: Weights | None = None, hyperparameters: Hyperparameters | None = None
    ) -> TrainState:
        seed = (hyperparameters or Hyperparameters.of(self._config)).seed
        return self.state_of(self.rules.trained(self._random_weights(seed) | (pretrained or {}), seed))

    def _step(
        self,
        state: TrainState,
        batch: Batch,
        text: Text,
        frozen: Weights | None = None,
        hyperparameters: Hyperparameters | None = None,
    ) -> tuple[TrainState, Outcome]:
        seed, learning_rate = hyperparameters or Hyperparameters.of(self._config)
        key = jax.random.fold_in(jax.random.split(jax.random.key(seed))[1], state.step)
        schedule = make_schedule(self._config.optimizer, self._config.steps, learning_rate)
        specs = sharding.WHOLE, sharding.specs_of(self.abstract_state.weights)

        def mean_gradients(weights: _Weights, key: PRNGKeyArray, rows: Inputs) -> _Gradients:
            return sharding.mean_over_devices(self._mesh, self.gradients(weights, key, rows), specs)

        compute = sharding.on_each_device(self._mesh, mean_gradients, self._abstract_weights, specs)
        (loss, non_finite), gradients = compute((state.weights, frozen or {}), key, (batch, text))
        metrics = {
            "loss": loss,
            "gradient_norm": optax.tree.norm(gradients),
            "learning_rate": schedule(state.step),
        }
        applied = jnp.isfinite(loss + metrics["gradient_norm"])
        # Choosing between the two states array by array would copy them all.
        state = jax.lax.cond(applied, lambda state: self._updated(state, gradients, schedule), _skipped, state)
        return state, Outcome(metrics, applied, batch.source, batch.frame, non_finite[batch.draw] > 0)

    def _updated(self, state: TrainState, gradients: Weights, schedule: optax.Schedule) -> TrainState:
        config = self._config.optimizer
        rule = make_optimizer(config, schedule, self.rules.decays)
        updates, optimizer = rule.update(gradients, state.optimizer, state.weights)
        updates = {path: each * self.rules.learning_rate_factor(path) for path, each in updates.items()}
        weights: Weights = optax.apply_updates(state.weights, updates)
        # The EMA starts short, so that a brief run does not end with mostly initial weights.
        decay = jnp.minimum(config.ema_decay, state.step / (state.step + 9))
        return TrainState(state.step + 1, weights, optax.incremental_update(weights, state.ema, 1 - decay), optimizer)

    def _network(self, trained: Weights, frozen: Weights) -> BaseNetwork:
        """Returns the network from one device's shares of the weights."""
        trained = sharding.as_layers_take_them(trained, self.abstract_state.weights, self._stacked)
        frozen = sharding.as_layers_take_them(frozen, self.abstract_frozen, self._stacked)
        return self.skeleton.bind(self.rules.join(trained, frozen))

    def gradients(self, shares: _Weights, key: PRNGKeyArray, rows: Inputs) -> _Gradients:
        """Returns the loss and the gradients of one device's rows, accumulated over its microbatches.

        The gradient of a weight that FSDP splits is this device's share of the sum over its group.
        """
        weights, frozen = shares
        none = jnp.zeros(self._config.batch_size)

        @functools.partial(jax.value_and_grad, has_aux=True)
        def one_microbatch(weights: Weights, batch: Batch, text: Text) -> tuple[Array, Array]:
            # The loss folds each sample's index into the same key, and no index is this large.
            batch = augment(batch, jax.random.fold_in(key, 2**31 - 1), self._config.augment)
            losses = self.objective.compute_loss(self._network(weights, frozen), batch, text, key)
            return losses.mean() / self.microbatches, none.at[batch.draw].set(1.0 - jnp.isfinite(losses))

        def add(total: _Gradients, inputs: Inputs) -> tuple[_Gradients, None]:
            return optax.tree.add(total, one_microbatch(weights, *inputs)), None

        if self.microbatches == 1:
            return one_microbatch(weights, *rows)
        microbatches = jax.tree.map(lambda array: array.reshape(self.microbatches, -1, *array.shape[1:]), rows)
        return jax.lax.scan(add, ((jnp.zeros(()), none), optax.tree.zeros_like(weights)), microbatches)[0]

    def _held_out_loss(self, weights: Weights, batch: Batch, text: Text, number: int) -> Float[Array, ""]:
        """Returns the loss of the held-out batch `number`, with the same noise in every run and no state noise."""

        def loss(network: BaseNetwork, key: PRNGKeyArray, rows: Inputs) -> Array:
            own = self.objective.compute_loss(network, *rows, key, training=False).mean()
            return sharding.mean_over_devices(self._mesh, own)

        return self._with_network(loss, sharding.WHOLE)(weights, jax.random.key(number), (batch, text))

    def _predict(
        self, weights: Weights, batch: Batch, text: Text, number: int
    ) -> tuple[Int[Array, " batch"], Float[Array, "batch time action"]]:
        """Returns each sample's frame and sampled, encoded action chunk, with the same noise in every run."""

        def chunks(network: BaseNetwork, key: PRNGKeyArray, rows: Inputs) -> Array:
            batch, text = rows
            noise = jax.vmap(lambda place: jax.random.normal(jax.random.fold_in(key, place), batch.actions.shape[1:]))
            free = jnp.zeros_like(batch.recorded)
            return self.objective.sample_actions(network, batch.observation, text, noise(batch.draw), free)

        return batch.frame, self._with_network(chunks, sharding.ROWS)(weights, jax.random.key(number), (batch, text))

    def _with_network(self, function: Callable[..., Array], results: PartitionSpec) -> Callable[..., Array]:
        """Turns `function(network, key, rows)` into one that takes the network's weights, and runs on each device."""

        def own(shares: Weights, key: PRNGKeyArray, rows: Inputs) -> Array:
            weights = sharding.as_layers_take_them(shares, self._abstract_network, self._stacked)
            return function(self.skeleton.bind(weights), key, rows)

        return sharding.on_each_device(self._mesh, own, self._abstract_network, results)


def _skipped(state: TrainState) -> TrainState:
    """Advances only the step counters, so that the batches and the learning rate keep to their schedules."""
    return jax.tree.map(lambda each: each + 1 if jnp.issubdtype(each.dtype, jnp.integer) else each, state)
