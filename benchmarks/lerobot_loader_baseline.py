"""LeRobot's side of lerobot_loader.py. It runs in LeRobot's environment, and answers one line of JSON with another."""

import importlib.metadata
import json
import sys
import time

import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset

torch.set_num_threads(1)  # As in a DataLoader's worker.
root = sys.argv[1]
with open(f"{root}/meta/info.json") as file:
    chunk = {"action": (np.arange(48) / json.load(file)["fps"]).tolist()}
datasets = {
    name: LeRobotDataset("local/repeated", root, delta_timestamps=chunk, video_backend=name)
    for name in ("torchcodec", "pyav")
}
rng = np.random.default_rng(0)


def images(dataset: LeRobotDataset, frame: int) -> list[np.ndarray]:
    sample = dataset[frame]
    return [(255 * sample[key]).round().permute(1, 2, 0).numpy().astype(np.uint8) for key in dataset.meta.camera_keys]


def samples_per_cpu_second(dataset: LeRobotDataset, count: int) -> float:
    began = time.process_time()
    for batch in rng.integers(len(dataset), size=(count // 32, 32)).tolist():
        torch.utils.data.default_collate([dataset[frame] for frame in batch])
    return count / (time.process_time() - began)


for line in sys.stdin:
    request = json.loads(line)
    if "frames" in request:
        np.savez(
            request["out"], **{name: [images(each, n) for n in request["frames"]] for name, each in datasets.items()}
        )
        answer = {"version": importlib.metadata.version("lerobot")}
    else:
        answer = {name: samples_per_cpu_second(each, request["samples"]) for name, each in datasets.items()}
    print(json.dumps(answer), flush=True)
