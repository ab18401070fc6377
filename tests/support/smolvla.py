"""A very small SmolVLA that LeRobot saved, and the inputs on which the VLA is compared with LeRobot and transformers.

The archive has `vlm/`, `checkpoint/`, their outputs in `expected.safetensors`, and in `published/` the files and tensor
shapes that LeRobot makes for the config of lerobot/smolvla_base. tests/model/make_smolvla.py writes it.
"""

import json
import tarfile
from pathlib import Path

import numpy as np

from tests.support import references

ARCHIVE = Path(__file__).parents[1] / "model/smolvla.tar.xz"
REAL_VLM = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "9cda5c165b28c68a52e9bb542d2b89f0f6963709"
SIZE = 32
STEPS = 48  # Of LeRobot's 50, at 30 Hz.
COLUMNS = 32
ROBOT = {
    "name": "five_joints",
    "rate_hz": 30,
    "cameras": ["wrist", "top"],  # The checkpoint has them in the other order.
    "state": [{"name": "joints", "kind": "joints", "size": 5}],
    "action": [{"name": "targets", "kind": "joints", "size": 3}],
}
# The prompt, and the height and width of each camera's image. Only the last case has to be interpolated.
CASES = {
    "padded": ("put the cube on mat 2", {"top": (24, 32), "wrist": (32, 32)}),
    "long_prompt": (references.TEXTS[1] * 2, {"top": (32, 20), "wrist": (32, 32)}),
    "resized": ("stop", {"top": (45, 70), "wrist": (17, 13)}),
}
# What the config.json of lerobot/smolvla_base has besides LeRobot's defaults, and that repository's files.
PUBLISHED_CONFIG = {
    "load_vlm_weights": True,
    "prefix_length": 0,
    "pad_language_to": "max_length",
    "num_expert_layers": 0,
}
PUBLISHED_FILES = {
    "config.json",
    "model.safetensors",
    "policy_preprocessor.json",
    "policy_preprocessor_step_5_normalizer_processor.safetensors",
    "policy_postprocessor.json",
    "policy_postprocessor_step_0_unnormalizer_processor.safetensors",
}


def observation(case):
    prompt, shapes = CASES[case]
    images = {}
    for number, (camera, (height, width)) in enumerate(shapes.items()):
        images[camera] = references.image(80)[7 * number :, 3 * number :][:height, :width].copy()
    state = np.random.RandomState(len(prompt)).uniform(-1, 1, 5).astype(np.float32)
    return {"images": images, "state": {"joints": state}, "prompt": prompt}


def noise(seed):
    """What a policy starts from with this seed."""
    return np.random.default_rng(seed).standard_normal((STEPS, COLUMNS), np.float32)


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def unpack(folder):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    change_json(folder / "checkpoint/config.json", vlm_model_name=str(folder / "vlm"))
    return folder
