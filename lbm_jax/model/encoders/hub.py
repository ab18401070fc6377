"""Pretrained models: finds their files, in a folder or on the Hugging Face hub, and reads their weights."""

import contextlib
import dataclasses
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pydantic
import safetensors

from lbm_jax.errors import HubOutage, LbmError
from lbm_jax.io import cache
from lbm_jax.io.huggingface import is_repository_name
from lbm_jax.io.storage import local_path
from lbm_jax.model.layers.transformer import TransformerSpec
from lbm_jax.model.params import Skeleton, Weights

Role = Literal["text", "image"]

WEIGHTS_FILE = "model.safetensors"
PREPROCESSOR_FILE = "preprocessor_config.json"
SMOLVLM = "smolvlm"  # Its `model_type`.
_PAUSES = 1, 4  # Seconds before each further attempt at a download.
_KIND = "encoder"
_REVISION_FILE = "revision"
_TOKENIZER = "tokenizer.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_SENTENCEPIECE = "spiece.model"

Read = Callable[[str], np.ndarray]  # Reads a tensor by its name, in float32.

_TOWER_LAYER = {
    "attention_norm": ["layer_norm1"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention_out": ["self_attn.out_proj"],
    "mlp_norm": ["layer_norm2"],
    "mlp_in": ["mlp.fc1"],
    "mlp_out": ["mlp.fc2"],
}


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """Identifies a pretrained checkpoint, and the local folder that has its files."""

    name: str  # A hub repository, or an absolute folder.
    revision: str  # The hub's commit, or a digest of the folder's files.
    folder: Path
    role: Role

    @property
    def is_timm(self) -> bool:
        return _is_timm(self.folder)


def _is_timm(folder: Path) -> bool:
    """Tells whether timm saved the checkpoint. Its config.json then also holds the preprocessing."""
    config = folder / "config.json"
    return config.is_file() and b'"pretrained_cfg"' in config.read_bytes()


def _is_vlm(folder: Path) -> bool:
    """Tells whether the checkpoint is a VLM. As a text encoder it only tokenises, and so needs no weights."""
    config = folder / "config.json"
    return config.is_file() and f'"{SMOLVLM}"'.encode() in config.read_bytes()


def locate(name: str, revision: str | None = None, role: Role = "text", *, download: bool = True) -> Pretrained:
    """Finds a checkpoint in a folder or on the hub. A copy in the hub's cache is used without touching the network."""
    key = f"model.{role}.encoder"
    folder = local_path(name, f"{key}: ")
    if folder.is_dir():
        if missing := _missing(folder, role):
            raise LbmError(f"{key}: {folder} has no {missing}. It needs {', '.join(files(folder, role))}.")
        found = Pretrained(str(folder.resolve()), digest(folder, role) or "", folder, role)
        if revision and found.revision != revision:
            raise LbmError(f"The {role} encoder in {folder} is not the one that was trained with. Restore its files.")
        return found
    if not is_repository_name(name):
        raise LbmError(f"{key}: there is no folder {folder}. Name one, or a hub model as OWNER/NAME.")
    if not revision and (pinned := cache.find(_KIND, [name, role])):
        revision = (pinned / _REVISION_FILE).read_text()
    cached = _cached(name, revision, role)
    if revision and not cached and (shared := cache.find(_KIND, [name, role, revision])):
        return Pretrained(name, revision, shared, role)
    if not cached and not download:
        raise LbmError(f"{key}: '{name}' is not on this machine. Run `hf download {name}` first, or name a folder.")
    folder = cached or _download(name, revision, role)
    return Pretrained(name, folder.name, folder, role)


def share(pretrained: Pretrained, *, pinned: bool = True) -> None:
    """Copies a hub model into the cache, where `locate` finds it on every host. If `pinned`, by its name alone too."""
    if not is_repository_name(pretrained.name):
        return

    def copy(folder: Path) -> None:
        for name in files(pretrained.folder, pretrained.role):
            shutil.copyfile(pretrained.folder / name, folder / name)

    def pin(folder: Path) -> None:
        (folder / _REVISION_FILE).write_text(pretrained.revision)

    cache.entry(_KIND, [pretrained.name, pretrained.role, pretrained.revision], copy)
    if pinned:
        cache.entry(_KIND, [pretrained.name, pretrained.role], pin)


def files(folder: Path, role: Role) -> tuple[str, ...]:
    """Returns the names of the files that a checkpoint needs. Saved policies hold a digest of them in this order."""
    if role == "image":
        return ("config.json", WEIGHTS_FILE) if _is_timm(folder) else ("config.json", PREPROCESSOR_FILE, WEIGHTS_FILE)
    if _is_vlm(folder):
        return "config.json", _TOKENIZER, _TOKENIZER_CONFIG
    settings = folder / _TOKENIZER_CONFIG
    is_sentencepiece = settings.is_file() and b'"SiglipTokenizer"' in settings.read_bytes()
    return "config.json", _SENTENCEPIECE if is_sentencepiece else _TOKENIZER, _TOKENIZER_CONFIG, WEIGHTS_FILE


def _missing(folder: Path, role: Role) -> str | None:
    return next((name for name in files(folder, role) if not (folder / name).is_file()), None)


def digest(folder: Path, role: Role) -> str | None:
    """Returns a digest of a checkpoint's files, or None if one is missing."""
    if _missing(folder, role):
        return None
    whole = hashlib.sha256()
    for name in files(folder, role):
        with (folder / name).open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()[:40]


def _cached(name: str, revision: str | None, role: Role) -> Path | None:
    import huggingface_hub

    path = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(path).parent if isinstance(path, str) and not _missing(Path(path).parent, role) else None


def _download(name: str, revision: str | None, role: Role) -> Path:
    import huggingface_hub
    from huggingface_hub import errors

    own = [PREPROCESSOR_FILE] if role == "image" else [_TOKENIZER, _TOKENIZER_CONFIG, _SENTENCEPIECE]
    wanted = ["config.json", *own]
    lasting = errors.RepositoryNotFoundError, errors.RevisionNotFoundError
    for pause in (*_PAUSES, 0):
        failure = LbmError
        try:
            folder = Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=wanted))
            if _missing(folder, role):  # Only the config tells whether the weights are needed.
                everything = [*wanted, WEIGHTS_FILE]
                folder = Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=everything))
        except Exception as error:  # The hub's errors, its HTTP library's and the system's share no base class.
            problem = type(error).__name__
            if isinstance(error, lasting) or huggingface_hub.is_offline_mode():
                break
            failure = HubOutage
            time.sleep(pause)
        else:
            if not (missing := _missing(folder, role)):
                return folder
            problem = f"no {missing}"
            break
    raise failure(
        f"model.{role}.encoder: cannot get '{name}' from {huggingface_hub.constants.ENDPOINT} ({problem}). Check the "
        f"name and the connection. Or run `hf download {name}` where the hub can be reached, and copy the result: "
        f"into this machine's hub cache, or into a folder that you train with as --config.model.{role}.encoder=FOLDER."
    )


def unusable(pretrained: Pretrained, why: str) -> LbmError:
    """Returns the error for a checkpoint that cannot be used. `why` follows the folder's name in the message."""
    kinds = "SigLIP, CLIP, DINOv2 or ResNet" if pretrained.role == "image" else "T5, SigLIP or CLIP"
    kinds = "SmolVLM2" if _is_vlm(pretrained.folder) else kinds
    return LbmError(f"model.{pretrained.role}.encoder: {pretrained.folder} {why}. Use a whole {kinds} checkpoint.")


@contextlib.contextmanager
def reading(pretrained: Pretrained) -> Iterator[Any]:
    """Yields transformers, which takes seconds to import, and turns whatever fails into a short message."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Its notice that PyTorch is absent.
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # It warns of token numbers in SigLIP's config that nothing uses.
    try:
        yield transformers
    except LbmError:
        raise
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise unusable(pretrained, f"has the unsupported {first['loc'][0]} {first['input']!r}") from None
    except Exception as error:  # Its configs, its tokenizers and safetensors share no base class.
        raise unusable(pretrained, f"cannot be read ({' '.join(str(error).split())[:160]})") from None
    finally:
        transformers.logging.set_verbosity(verbosity)


def load_weights(
    pretrained: Pretrained, skeleton: Skeleton, prefix: str, convert: Callable[[Read], Weights]
) -> Weights:
    """Reads a checkpoint's tensors through `convert`, and checks that the result fits `skeleton`.

    `prefix` is the tower's name in a checkpoint of both towers. A tower that was saved alone may lack it.
    """
    with reading(pretrained), safetensors.safe_open(pretrained.folder / WEIGHTS_FILE, "numpy") as file:
        start = prefix if any(name.startswith(prefix) for name in file.keys()) else ""  # noqa: SIM118
        weights = convert(lambda name: np.asarray(file.get_tensor(start + name), np.float32))
    if misfit := skeleton.first_misfit(weights):
        raise unusable(pretrained, f"has weights for '{misfit}' that do not fit its config.json")
    return weights


def module_weights(read: Read, ours: str, theirs: list[str], *, bias: bool = True) -> Weights:
    """Reads a norm or a linear layer, or concatenates several, from the names `theirs` to the path `ours`.

    The checkpoint stores matrices with the output axis first.
    """
    weight = np.concatenate([read(f"{name}.weight") for name in theirs]).T
    weights = {f"{ours}/{'scale' if weight.ndim == 1 else 'kernel'}": weight}
    return weights | ({f"{ours}/bias": np.concatenate([read(f"{name}.bias") for name in theirs])} if bias else {})


def transformer_weights(
    read: Read,
    spec: TransformerSpec,
    last_norm: str,
    layer: str = "encoder.layers.{}.",
    names: Mapping[str, list[str]] = _TOWER_LAYER,
) -> Weights:
    """Reads a transformer's final norm and its layers, whose weights it stacks.

    `layer` is the template of a layer's prefix in the checkpoint, and `names` maps our modules to the checkpoint's.
    """
    layers = [layer.format(number) for number in range(spec.depth)]
    weights = module_weights(read, "transformer/norm", [last_norm], bias=not spec.t5)
    return weights | stacked_weights(read, "transformer/layers", layers, names, bias=not spec.t5)


def stacked_weights(
    read: Read, stack: str, layers: Sequence[str], names: Mapping[str, list[str]], *, bias: bool
) -> Weights:
    """Reads the layers with these prefixes into the path `stack`. `names` maps our modules to the checkpoint's."""
    weights: Weights = {}
    for ours, theirs in names.items():
        apart = [module_weights(read, ours, [layer + name for name in theirs], bias=bias) for layer in layers]
        weights |= {f"{stack}/{path}": np.stack([each[path] for each in apart]) for path in apart[0]}
    return weights


def tower_spec(config: Any) -> TransformerSpec:
    """Returns the transformer's sizes from a SigLIP or CLIP text or vision config, or one with the same keys."""
    return TransformerSpec(
        width=config.hidden_size,
        depth=config.num_hidden_layers,
        heads=config.num_attention_heads,
        head_width=config.hidden_size // config.num_attention_heads,
        hidden=config.intermediate_size,
        activation=config.hidden_act,
        epsilon=config.layer_norm_eps,
    )
