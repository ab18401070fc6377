"""Takes one train step on every device that JAX sees: step_on_devices.py MIXTURE OUT.npz CASE, with CASE as JSON."""

import json
import math
import re
import sys

import jax
import numpy as np
import optax

from lbm_jax.training import sharding
from lbm_jax.training.parameter_rules import Rule
from lbm_jax.training.step import Trainer
from tests.support.models import ToyModel

KEYS = {"model.width": 64, "model.mlp_ratio": 4, "model.depth": 8, "model.scan": True}
KEYS |= {"optimizer.warmup_steps": 0, "augment.contrast": 0.2}


def largest_results(text, operation):
    """Returns the most values in one array that any such collective of the compiled step gives."""
    results = re.findall(rf"= (.*?) {operation}(?:-start)?\(", text)
    shapes = (shape for result in results for shape in re.findall(r"\[([\d,]*)\]", result))
    return max((math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes), default=0)


if __name__ == "__main__":
    case = json.loads(sys.argv[3])
    rules = [Rule("dit/*/kernel", lora_rank=2)] if case.pop("lora", False) else []
    toy = ToyModel(sys.argv[1], KEYS | case)
    mesh = sharding.make_mesh(toy.config.fsdp, toy.config.batch_size)
    trainer = Trainer(toy.skeleton, toy.config, mesh, rules)
    batch = toy.batches(mesh.size * trainer.microbatches).training(0)
    trained = jax.device_get(trainer.rules.trained(toy.weights, 0))
    rng = np.random.default_rng(0)
    trained |= {
        path: rng.normal(0, 0.1, each.shape).astype("f") for path, each in trained.items() if path.endswith("/up")
    }
    state = sharding.from_host(jax.jit(trainer.state_of)(trained), trainer.abstract_state)
    frozen = sharding.from_host(trainer.rules.frozen(toy.weights), trainer.abstract_frozen)
    inputs = trainer.place(batch, toy.text(batch))
    held_out = trainer.held_out_loss(toy.weights, *inputs, 0)
    step = trainer.step.lower(state, *inputs, frozen).compile()
    state, outcome = step(state, *inputs, frozen)
    parts = [part for _, part in optax.tree.get_all_with_path(state.optimizer, "mu")]  # With Muon there are two.
    momentum = {path: each for part in parts for path, each in part.items() if isinstance(each, jax.Array)}
    memory = step.memory_analysis()
    np.savez(
        sys.argv[2],
        passes=trainer.microbatches,
        devices=mesh.size,
        loss=outcome.metrics["loss"],
        held_out=held_out,
        gradient=np.concatenate([np.ravel(momentum[path]) for path in trained]),
        update=np.concatenate([np.ravel(state.weights[path] - trained[path]) for path in trained]),
        gathered=largest_results(step.as_text(), "all-gather"),
        all_reduced=largest_results(step.as_text(), "all-reduce"),
        scattered=largest_results(step.as_text(), "reduce-scatter"),
        state_bytes=memory.argument_size_in_bytes,
        scratch_bytes=memory.temp_size_in_bytes,
        weights=sum(each.size for each in toy.weights.values()),
        one_matrix=max(each[0].size if path.startswith("dit/") else each.size for path, each in toy.weights.items()),
    )
