"""Trains the network with a loop and an optimizer of your own, and saves a policy.

python examples/own_training_loop.py mini robot.yaml runs/own_loop
"""

import sys

import jax
import optax

import lbm_jax
from lbm_jax import nn

config_name, mixture, out = sys.argv[1:]
config = lbm_jax.load_config(config_name, {"mixture": mixture})
batches = lbm_jax.open_batches(config)
objective = nn.FlowMatching(config.flow)
optimizer = optax.adamw(optax.cosine_decay_schedule(1e-3, config.steps))


@jax.jit
def train_step(weights, optimizer_state, batch, text, key):
    def mean_loss(weights):
        network = batches.skeleton.bind(weights)
        return objective.compute_loss(network, batch, text, key).mean()

    loss, gradients = jax.value_and_grad(mean_loss)(weights)
    updates, optimizer_state = optimizer.update(gradients, optimizer_state, weights)
    return optax.apply_updates(weights, updates), optimizer_state, loss


weights = batches.initial_weights()
optimizer_state = optimizer.init(weights)
for step, batch in enumerate(batches):
    key = jax.random.key(step)
    weights, optimizer_state, loss = train_step(weights, optimizer_state, batch, batches.text(batch), key)
    if step % config.log_every == 0:
        print(f"step {step}: loss {loss:.4f}")
print("Policy:", batches.save_policy(weights, out))
