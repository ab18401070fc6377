"""What a fine-tune would load, add and freeze, and the memory that it would need."""

import math
from typing import Any

import jax
import numpy as np

from lbm_jax.data.sources.access import Access
from lbm_jax.robot.batch import Text
from lbm_jax.robot.layout import Layout
from lbm_jax.training.config import TrainConfig
from lbm_jax.training.finetuning.tuning import Tuning
from lbm_jax.training.planning.plan import traced_peak
from lbm_jax.training.planning.workload import count_bytes
from lbm_jax.training.preparation import Prepared, prepare
from lbm_jax.training.sharding import FSDP, make_mesh
from lbm_jax.training.step import Trainer


def dry_run(config: TrainConfig, tuning: Tuning, access: Access) -> dict[str, Any]:
    """Returns a report of what a fine-tune would load, add, freeze and train, and of its memory.

    It opens the data as training would, and allocates no training state.
    """
    mesh = make_mesh(config.fsdp, config.batch_size)
    prepared = prepare(config, access, mesh, None, tuning)
    skeleton = prepared.manifest.skeleton()
    robot = prepared.mixture.sources[0].embodiment
    trainer = Trainer(skeleton, config, mesh, prepared.rules)
    trained = {path: each.size for path, each in trainer.abstract_state.weights.items()}
    weights = {path: _count(prepared, path, math.prod(shape), trained) for path, shape in skeleton.shapes.items()}

    batch = prepared.batches.training(0)
    tokens = config.model.text.max_tokens
    words = np.zeros((len(batch.draw), tokens, prepared.encoder.features), np.float16)
    inputs = jax.tree.map(
        lambda each: each[: len(each) // jax.local_device_count()], (batch, Text(words, words[..., 0] > 0))
    )
    known = prepared.base.manifest.layout if prepared.base else None
    return {
        "embodiment": robot.name,
        "chunk_steps": prepared.codec.steps(robot.name),
        "chunk_seconds": prepared.codec.steps(robot.name) / robot.rate_hz,
        "config": config.model_dump(mode="json"),
        "weights": weights,
        "totals": {kind: sum(each[kind] for each in weights.values()) for kind in next(iter(weights.values()))},
        "reused": _reused(prepared.codec.layout, robot.name, known),
        "state_bytes": count_bytes((trainer.abstract_state, trainer.abstract_frozen)),
        "peak_bytes_per_device": traced_peak(skeleton, config, mesh.size, mesh.shape[FSDP], inputs, prepared.rules),
    }


def _count(prepared: Prepared, path: str, size: int, trained: dict[str, int]) -> dict[str, int]:
    """Counts a weight's loaded, new, frozen and trained values.

    LoRA's factors count as new, under the matrix that they change.
    """
    image = prepared.manifest.image_encoder
    pretrained = size if image and image.spec.owns(path) and prepared.manifest.model.image.pretrained else 0
    loaded = min(size, np.size(prepared.base.weights.get(path, ()))) if prepared.base else pretrained
    factors = trained.get(f"{path}/down", 0) + trained.get(f"{path}/up", 0)
    changed = trained.get(path, 0)
    return {"loaded": loaded, "new": size - loaded + factors, "frozen": size - changed, "trained": changed + factors}


def _reused(layout: Layout, name: str, known: Layout | None) -> dict[str, list[str]]:
    """Maps each of the robot's fields and cameras to the base policy's robots whose weights it starts with."""
    robots = known.embodiments if known else ()
    found = {}
    for part, slots in (("state", layout.state_slots), ("action", layout.action_slots)):
        for field in getattr(layout.embodiment(name), part):
            users = next(slot.fields for slot in slots if f"{name}/{field.name}" in slot.fields)
            owners = {user.partition("/")[0] for user in users}
            found[f"{part}.{field.name}"] = [
                each.name for each in robots if each.name in owners or layout.padded_columns
            ]
    for camera in layout.embodiment(name).cameras:
        found[f"cameras.{camera}"] = [each.name for each in robots if camera in each.cameras]
    return found
