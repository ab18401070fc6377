"""Stores the outputs of the PyTorch encoders. With torch, transformers, timm, Pillow and sentencepiece:

python -m tests.model.make_references
"""

import json
import tempfile
from pathlib import Path

import safetensors.numpy
import timm
import torch
import transformers

from tests.support import references


def text_outputs(name, where, revision):
    tokenizer = transformers.AutoTokenizer.from_pretrained(where, revision=revision)
    if name.startswith("t5"):
        model, limit = transformers.T5EncoderModel.from_pretrained(where, revision=revision), references.MAX_TOKENS
    else:
        model = transformers.AutoModel.from_pretrained(where, revision=revision).text_model
        limit = model.config.max_position_embeddings
    for number, text in enumerate(references.TEXTS):
        length = len(tokenizer(text, truncation=True, max_length=limit)["input_ids"])
        padding = "max_length" if name.startswith("siglip") else False
        ids = tokenizer(text, truncation=True, max_length=limit, padding=padding, return_tensors="pt")["input_ids"]
        tokens = model.eval()(input_ids=ids).last_hidden_state[0]
        yield f"text/{name}/{number}", tokens[[*range(length - 1), -1]]  # The last is the one that SigLIP pools.


def timm_outputs(name, where, revision):
    model = timm.create_model(f"hf-hub:{where}@{revision}", pretrained=True).eval()
    for path, module in list(model.named_modules()):
        if name.endswith(references.GROUP_NORM) and isinstance(module, torch.nn.BatchNorm2d):
            norm = torch.nn.GroupNorm(module.num_features // 16, module.num_features)
            norm.load_state_dict({"weight": module.weight, "bias": module.bias})
            model.set_submodule(path, norm)
    pixels = torch.tensor(references.image(references.IMAGE_ENCODERS[name])) / 255
    pixels = (pixels - torch.tensor(model.pretrained_cfg["mean"])) / torch.tensor(model.pretrained_cfg["std"])
    return model.forward_features(pixels.permute(2, 0, 1)[None])[0].flatten(1).T


def backbone_outputs(name, where, revision):
    model = transformers.AutoModel.from_pretrained(where, revision=revision).eval()
    prepare = transformers.AutoImageProcessor.from_pretrained(where, revision=revision)
    image = references.image(references.IMAGE_ENCODERS[name])
    features = model(**prepare(image, do_resize=False, do_center_crop=False, return_tensors="pt")).last_hidden_state[0]
    return features[1:] if name.startswith("dinov2") else features.flatten(1).T


def image_outputs(name, where, revision):
    if name.startswith(("resnet", "dinov2")):
        yield f"image/{name}", (timm_outputs if where.startswith("timm/") else backbone_outputs)(name, where, revision)
        return
    model = transformers.AutoModel.from_pretrained(where, revision=revision).vision_model.eval()
    kind = transformers.CLIPImageProcessor if name == "clip" else transformers.SiglipImageProcessor
    processor = kind.from_pretrained(where, revision=revision, do_resize=False, do_center_crop=False)
    tokens = model(**processor(references.image(model.config.image_size), return_tensors="pt")).last_hidden_state[0]
    # CLIP's last norm is applied to its class token alone. The policy gives it the patches.
    yield f"image/{name}", model.post_layernorm(tokens[1:]) if name == "clip" else tokens


if __name__ == "__main__":
    arrays = {}
    for names, outputs in ((references.TEXT_ENCODERS, text_outputs), (references.IMAGE_ENCODERS, image_outputs)):
        for name in names:
            with tempfile.TemporaryDirectory() as folder, torch.no_grad():
                where = references.checkpoint(name.removesuffix(references.GROUP_NORM), Path(folder))
                arrays |= {key: each.numpy() for key, each in outputs(name, *where)}
    about = {
        "made_with": f"transformers {transformers.__version__}, timm {timm.__version__}, torch {torch.__version__}",
        "lengths": json.dumps({key: len(each) for key, each in arrays.items()}),
    }
    safetensors.numpy.save_file({key: references.sample(each) for key, each in arrays.items()}, references.FILE, about)
