"""Writes the archive that tests/support/smolvla.py describes. With `lerobot[smolvla]` and transformers 5:

python -m tests.model.make_smolvla

One of LeRobot's dependencies installs a package named `tests`. Delete that from the environment first.
"""

import contextlib
import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import huggingface_hub
import lerobot
import numpy as np
import safetensors.numpy
import tokenizers
import torch
import transformers
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies.factory import make_pre_post_processors
from lerobot.policies.smolvla.configuration_smolvla import SmolVLAConfig
from lerobot.policies.smolvla.modeling_smolvla import SmolVLAPolicy

from tests.support import references, smolvla

SPECIAL = {"image_token": "<image>", "fake_image_token": "<fake>", "global_image_token": "<global>"}


def randomise(model):
    """Leaves no weight at zero or one, and keeps every layer's effect of the order of its input."""
    for name, weight in model.named_parameters():
        scale = weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.2
        weight.copy_(scale * torch.randn(weight.shape) + ("norm" in name and name.endswith("weight")))
    return model


def write_vlm(folder):
    # The bytes' ids lie on both sides of 1,024, where an id needs a second digit.
    pieces = [f"<{number}>" for number in range(900)] + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = transformers.GPT2Tokenizer(
        vocabulary, [], pad_token="<0>", truncation_side="left", extra_special_tokens=SPECIAL
    )
    images = transformers.SmolVLMImageProcessor()
    transformers.SmolVLMProcessor(images, tokenizer, transformers.SmolVLMVideoProcessor()).save_pretrained(folder)
    images.save_pretrained(folder)
    vision = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 5, "num_attention_heads": 4}
    text |= {"model_type": "llama", "num_key_value_heads": 2, "head_dim": 8, "vocab_size": len(tokenizer)}
    config = transformers.SmolVLMConfig(
        vision_config=vision | {"image_size": smolvla.SIZE, "patch_size": 4},
        text_config=text | {"rope_theta": 100_000.0, "rms_norm_eps": 1e-5},
        scale_factor=2,
        pad_token_id=0,
    )
    randomise(transformers.SmolVLMForConditionalGeneration(config)).bfloat16().save_pretrained(folder)


def backbone_outputs(where, revision, size):
    """An image's tokens, and the language model's output when they and a text attend to each other freely."""
    model = transformers.AutoModel.from_pretrained(where, revision=revision, dtype=torch.float32).eval()
    ids = transformers.AutoTokenizer.from_pretrained(where, revision=revision)(references.TEXTS[0] + "\n")["input_ids"]
    pixels = torch.tensor(references.image(size)).permute(2, 0, 1)[None] / 127.5 - 1
    image = model.connector(model.vision_model(pixel_values=pixels).last_hidden_state)
    tokens = torch.cat([image, model.text_model.embed_tokens(torch.tensor([ids]))], dim=1)
    free = torch.zeros(1, 1, tokens.shape[1], tokens.shape[1])
    output = model.text_model(inputs_embeds=tokens, attention_mask=free).last_hidden_state
    return {"image": references.sample(image[0].numpy()), "output": references.sample(output[0].numpy())}


def make_config(cameras, state, action, **keys):
    inputs = {f"observation.images.{name}": PolicyFeature(FeatureType.VISUAL, (3, 256, 256)) for name in cameras}
    return SmolVLAConfig(
        input_features={"observation.state": PolicyFeature(FeatureType.STATE, (state,))} | inputs,
        output_features={"action": PolicyFeature(FeatureType.ACTION, (action,))},
        device="cpu",
        **smolvla.PUBLISHED_CONFIG | keys,
    )


def write_checkpoint(folder):
    sizes = {"resize_imgs_with_padding": (smolvla.SIZE, smolvla.SIZE), "num_vlm_layers": 4, "tokenizer_max_length": 24}
    config = make_config(["top", "wrist"], 5, 3, vlm_model_name="vlm", **sizes)
    statistics = {
        key: {"mean": 0.4 * torch.rand(size) - 0.2, "std": 0.4 + 0.5 * torch.rand(size)}
        for key, size in (("observation.state", 5), ("action", 3))
    }
    for each in (randomise(SmolVLAPolicy(config)), *make_pre_post_processors(config, dataset_stats=statistics)):
        each.save_pretrained(folder)


def chunks(folder):
    policy = SmolVLAPolicy.from_pretrained(folder).float()
    before, after = make_pre_post_processors(policy.config, pretrained_path=folder)
    for seed, case in enumerate(smolvla.CASES):
        seen = smolvla.observation(case)
        batch = {"observation.state": torch.tensor(seen["state"]["joints"]), "task": seen["prompt"]}
        for camera, image in seen["images"].items():
            batch[f"observation.images.{camera}"] = torch.tensor(image).permute(2, 0, 1) / 255
        noise = torch.tensor(np.pad(smolvla.noise(seed), ((0, policy.config.chunk_size - smolvla.STEPS), (0, 0))))
        yield f"chunk/{case}", after(policy.predict_action_chunk(before(batch), noise=noise[None]))[0].numpy()
        if case == "resized":
            for camera, image in zip(seen["images"], policy.prepare_images(before(batch))[0], strict=True):
                yield f"pixels/{camera}", (127.5 * (image[0] + 1)).permute(1, 2, 0).contiguous().numpy()


def write_published(folder):
    config = make_config(["camera1", "camera2", "camera3"], 6, 6, load_vlm_weights=False)
    with torch.device("meta"):
        shapes = {name: list(each.shape) for name, each in SmolVLAPolicy(config).state_dict().items()}
    config.load_vlm_weights = True
    config.save_pretrained(folder)
    shutil.copyfile(huggingface_hub.hf_hub_download(config.vlm_model_name, "config.json"), folder / "vlm_config.json")
    (folder / "tensors.json").write_text(json.dumps(shapes))


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), torch.no_grad():
        write_vlm("vlm")
        write_checkpoint("checkpoint")
        write_published(Path("published"))
        arrays = dict(chunks("checkpoint"))
        backbones = {"toy": ("vlm", None, smolvla.SIZE), "toy_halved": ("vlm", None, smolvla.SIZE // 2)}
        for name, where in (backbones | {"real": (*smolvla.REAL_VLM, 512)}).items():
            arrays |= {f"{name}/{key}": each for key, each in backbone_outputs(*where).items()}
        versions = f"lerobot {lerobot.__version__}, transformers {transformers.__version__}, torch {torch.__version__}"
        safetensors.numpy.save_file(arrays, "expected.safetensors", {"made_with": versions})
        with tarfile.open(smolvla.ARCHIVE, "w:xz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path, filter=anonymous)
