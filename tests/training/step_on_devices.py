"""Takes one train step on every device that JAX sees: step_on_devices.py MIXTURE FSDP MICROBATCH OUT.npz"""

import sys

import jax
import numpy as np
import optax

from lbm_jax.training import sharding
from lbm_jax.training.step import Trainer
from tests.support.models import ToyModel

if __name__ == "__main__":
    toy = ToyModel(
        sys.argv[1],
        {
            "model.width": 64,
            "model.mlp_ratio": 4,
            "optimizer.warmup_steps": 0,
            "microbatch": sys.argv[3],
            "augment.contrast": 0.2,
        },
    )
    mesh = sharding.make_mesh(int(sys.argv[2]), toy.config.batch_size)
    trainer = Trainer(toy.skeleton, toy.config, mesh)
    batch = toy.batches(mesh.size * trainer.microbatches).training(0)
    state = trainer.initial_state()
    state = state._replace(weights=jax.device_put(toy.weights, jax.tree.map(lambda x: x.sharding, state.weights)))
    state, outcome = trainer.step(state, *trainer.place(batch, toy.text(batch)))
    momentum = optax.tree.get(state.optimizer, "mu")
    np.savez(
        sys.argv[4],
        passes=trainer.microbatches,
        devices=mesh.size,
        split=sum(not weight.is_fully_replicated for weight in state.weights.values()),
        loss=outcome.metrics["loss"],
        gradient=np.concatenate([np.ravel(momentum[path]) for path in toy.weights]),
        update=np.concatenate([np.ravel(state.weights[path] - toy.weights[path]) for path in toy.weights]),
    )
