"""Requests with the keys, shapes and padding of openpi's three example clients, against the built-in embodiments."""

import jax
import numpy as np
import pytest
from PIL import Image

import lbm_jax
from lbm_jax import Policy
from lbm_jax.client import wire
from lbm_jax.policy.bundle import load_bundle
from lbm_jax.serving.service import Service
from tests.support import toys

STEPS = 40


def view(height, width, number):
    rows, columns = np.mgrid[:height, :width]
    return np.stack([40 + 200 * rows // height, 40 + 200 * columns // width, 0 * rows + 60 * number], -1).astype(
        np.uint8
    )


def padded(image):
    scale = 224 / max(image.shape)
    height, width = (int(side * scale) for side in image.shape[:2])
    canvas = Image.new("RGB", (224, 224))
    canvas.paste(Image.fromarray(image).resize((width, height)), ((224 - width) // 2, (224 - height) // 2))
    return np.asarray(canvas)


# By source: its cameras' stored size, its numbers' sizes, and the shape of the chunk that its client needs.
DATASETS = {
    "libero_goal": (("image", "wrist_image"), (256, 256), {"observation/state": 8, "action": 7}, (32, 7)),
    "aloha": (
        ("cam_high", "cam_left_wrist", "cam_right_wrist"),
        (240, 320),
        {"observation/state": 14, "action": 14},
        (48, 14),
    ),
    "droid_joints": (
        ("exterior_image_1_left", "wrist_image_left"),
        (180, 320),
        {"observation/joint_position": 7, "observation/gripper_position": 1}
        | {"action_dict/joint_velocity": 7, "action_dict/gripper_position": 1},
        (10, 8),
    ),
}


def episode(source):
    cameras, size, numbers, _ = DATASETS[source]
    rng = np.random.default_rng(0)
    steps = {key: rng.random((STEPS, count), np.float32) for key, count in numbers.items()}
    steps |= {f"observation/{name}": np.array([view(*size, 1 + n)] * STEPS) for n, name in enumerate(cameras)}
    return steps | {f"language_instruction{each}": "open it" for each in ("", "_2", "_3")}


def request(source, step):
    stored = {key: values[step] for key, values in episode(source).items() if key.startswith("observation/")}
    sent = {key: padded(each) if each.ndim == 3 else each.astype(np.float64) for key, each in stored.items()}
    if source != "aloha":
        return sent | {"prompt": "open it"}
    images = {key.partition("/")[2]: each.transpose(2, 0, 1) for key, each in sent.items() if each.ndim == 3}
    return {"state": sent["observation/state"], "images": images | {"cam_low": images["cam_high"]}, "prompt": "open it"}


@pytest.mark.parametrize("source", DATASETS)
def test_a_client_gets_its_shape_and_the_model_its_training_input(source, toy_overrides, tmp_path, monkeypatch):
    dataset = {"libero_goal": "libero_goal_no_noops", "droid_joints": "droid"}.get(source, source)
    with lbm_jax.EpisodeWriter(tmp_path / dataset, images="jpeg") as writer:
        writer.add(episode(source), {"episode_metadata/file_path": "success"})
    mixture = toys.write_yaml(tmp_path / "one.yaml", {"sources": [{"source": source}]})
    changes = {"mixture": mixture, "model.horizon": 48, "model.steps_per_token": 8}
    batches = lbm_jax.open_batches(lbm_jax.load_config("tiny", toy_overrides | changes), data_root=tmp_path)
    service = Service(Policy(load_bundle(batches.save_policy(batches.initial_weights(), tmp_path / "policy"))), None)
    sample, seen = service._policy._sample, []
    monkeypatch.setattr(service._policy, "_sample", lambda *inputs: seen.append(inputs[0]) or sample(*inputs))

    batch = batches[0]
    answer = wire.unpack(service.answer(wire.pack(request(source, batch.frame[0]))))
    assert answer["actions"].shape == DATASETS[source][3]
    ((body, images),) = seen
    trained_body, trained_images = batch.observation
    jax.tree.map(lambda ours, theirs: np.testing.assert_allclose(ours[0], theirs[0], atol=1e-5), body, trained_body)
    places = trained_images.place[0, 0]
    np.testing.assert_array_equal(images.camera[0], trained_images.camera[0, places])
    np.testing.assert_allclose(images.pixels[0].astype(int), trained_images.pixels[0, places], atol=3)  # Resized twice.
