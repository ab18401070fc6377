"""LeRobot's side of lerobot_policies.py. It runs in LeRobot's environment.

It trains one policy for a CPU time, prints a line of JSON, and then answers each request's file with action chunks.
The frames are already decoded and in memory, so all of its time goes into train steps.
"""

import functools
import importlib.metadata
import json
import math
import sys
import time

import numpy as np
import torch
import torchvision
from huggingface_hub import hf_hub_download
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.act.modeling_act import ACTConfig, ACTPolicy
from lerobot.policies.diffusion.modeling_diffusion import DiffusionConfig, DiffusionPolicy
from safetensors.torch import load_file
from torch import nn
from torchvision.models.resnet import BasicBlock

IMAGE = "observation.images.camera"
STATE = "observation.state"
IMAGENET = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
WARMUP = 0.05  # Of the time.


class NarrowResNet(nn.Module):
    """One residual block on patches. ResNet-18, the smallest that LeRobot offers, leaves a CPU too few steps.

    ACT reads `layer4` and `fc`, and Diffusion drops the last two children, as of any torchvision ResNet.
    """

    def __init__(self, patch, **_):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 32, patch, patch)
        self.relu = nn.ReLU()
        self.layer4 = BasicBlock(32, 32, norm_layer=lambda channels: nn.GroupNorm(2, channels))
        self.avgpool = nn.Identity()
        self.fc = nn.Linear(32, 1)


def frozen_resnet18(**options):
    """ACT's usual backbone with ImageNet's weights. Training it too would leave far fewer steps."""
    network = torchvision.models.resnet18(**options)
    network.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return network.requires_grad_(False)


class Scale:
    """LeRobot's normalisation: the range to -1 and 1 for Diffusion, and the mean and the deviation for ACT."""

    def __init__(self, values, by_range):
        low, high = values.aminmax(dim=0)
        self.centre = (low + high) / 2 if by_range else values.mean(0)
        self.spread = ((high - low) / 2 if by_range else values.std(0)) + 1e-8

    def encode(self, values):
        return (values - self.centre) / self.spread

    def decode(self, values):
        return values * self.spread + self.centre


class Learner:
    def __init__(self, data, recipe):
        self.recipe = recipe
        self.steps = int(data["chunk_steps"])
        self.data = {name: torch.from_numpy(values) for name, values in data.items()}
        self.diffuses = recipe["policy"] == "diffusion"
        self.state = Scale(self.data["state"], self.diffuses)
        self.action = Scale(self.data["action"], self.diffuses)
        shared = {
            "device": "cpu",
            "pretrained_backbone_weights": None,
            "input_features": {
                IMAGE: PolicyFeature(FeatureType.VISUAL, (3, *data["image"].shape[1:3])),
                STATE: PolicyFeature(FeatureType.STATE, data["state"].shape[1:]),
            },
            "output_features": {"action": PolicyFeature(FeatureType.ACTION, data["action"].shape[1:])},
        }
        shared |= recipe["config"]
        if self.diffuses:  # Its chunk starts at the earlier observation, and its U-Net halves the length.
            multiple = 2 ** len(shared["down_dims"])
            horizon = math.ceil((self.steps + 1) / multiple) * multiple
            self.policy = DiffusionPolicy(DiffusionConfig(horizon=horizon, n_action_steps=self.steps, **shared))
        else:
            self.policy = ACTPolicy(ACTConfig(chunk_size=self.steps, n_action_steps=self.steps, **shared))

    def observe(self, images, states):
        """Takes [batch, 2, ...] arrays, with the earlier frame first. ACT sees only the present."""
        if not self.diffuses:
            images, states = images[:, 1], states[:, 1]
        pixels = (images.movedim(-1, -3) / 255 - IMAGENET[0]) / IMAGENET[1]
        return {IMAGE: pixels, STATE: self.state.encode(states)}

    def batch(self):
        data = self.data
        frames = torch.randint(len(data["state"]), (self.recipe["batch_size"], 1))
        first, last = data["first"][frames], data["last"][frames]
        seen = (frames + torch.tensor([-1, 0])).clamp(first, last)
        wanted = frames + torch.tensor(self.policy.config.action_delta_indices)
        done = wanted.clamp(first, last)
        chunk = {"action": self.action.encode(data["action"][done]), "action_is_pad": done != wanted}
        return self.observe(data["image"][seen], data["state"][seen]) | chunk

    def train(self, seconds):
        """Uses the policy's own optimizer at the recipe's rate, with a warm-up and a cosine over the time."""
        preset = self.policy.config.get_optimizer_preset()
        optimizer = preset.build([each for each in self.policy.parameters() if each.requires_grad])
        losses = []
        began = time.process_time()
        while (done := (time.process_time() - began) / seconds) < 1:
            factor = min(done / WARMUP, (1 + math.cos(math.pi * done)) / 2)
            optimizer.param_groups[0]["lr"] = self.recipe["learning_rate"] * factor
            loss, _ = self.policy(self.batch())
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(self.policy.parameters(), preset.grad_clip_norm)
            optimizer.step()
            losses.append(loss.item())
        self.policy.eval()
        weights = sum(each.numel() for each in self.policy.parameters())
        return {"steps": len(losses), "loss": np.mean(losses[-100:]), "weights": weights}

    @torch.no_grad()
    def act(self, images, states):
        seen = self.observe(torch.from_numpy(images), torch.from_numpy(states))
        if not self.diffuses:
            return self.action.decode(self.policy.predict_action_chunk(seen))
        seen["observation.images"] = seen[IMAGE][:, :, None]
        return self.action.decode(self.policy.diffusion.generate_actions(seen))


def main():
    frames, recipe, seconds = sys.argv[1:]
    torch.set_num_threads(1)
    torch.manual_seed(0)
    # LeRobot looks a backbone up by its name there.
    torchvision.models.resnet_patch6 = functools.partial(NarrowResNet, 6)
    torchvision.models.resnet_patch12 = functools.partial(NarrowResNet, 12)
    torchvision.models.resnet18_frozen = frozen_resnet18
    learner = Learner(dict(np.load(frames)), json.loads(recipe))
    print(json.dumps(learner.train(float(seconds)) | {"lerobot": importlib.metadata.version("lerobot")}), flush=True)
    for line in sys.stdin:
        path = line.rstrip("\n")
        with np.load(path) as request:
            chunks = learner.act(request["images"], request["states"])
        np.savez(path, chunks=chunks.numpy())
        print(flush=True)


if __name__ == "__main__":
    main()
