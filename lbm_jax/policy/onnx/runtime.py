"""Runs an ONNX export with ONNX Runtime, through the codec that training used. It needs no JAX."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from lbm_jax.errors import LbmError
from lbm_jax.io.schema import Document, load_json
from lbm_jax.model.encoders.tokens import BaseTextEncoder, Loaded
from lbm_jax.parallel import usable_cores
from lbm_jax.policy.base import REMEMBERED_PROMPTS, BasePolicy, Inputs, Row
from lbm_jax.policy.loading import find_policy, load_robot
from lbm_jax.policy.manifest import MANIFEST_FILE, ONNX_FOLDER, BaseManifest, incomplete, load_codec
from lbm_jax.robot.embodiment import Embodiment

SETTINGS_FILE = "onnx.json"
TEXT_GRAPH = "text.onnx"
TOKENIZER_FILE = "tokenizer.json"
OVERFLOW_GRAPH = "overflow.onnx"  # An 8-bit matmul of the largest values. It returns how far the result is off.
OVERFLOW_ROWS = np.full((16, 64), 255, np.uint8)

_PROVIDERS = "TensorrtExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"


class Settings(Document):
    """Records what running an export's text encoder takes, and how the export was made."""

    text_length: int
    text_padding: int | None
    lowers: bool
    euler_steps: int
    quantised: bool
    sizes: dict[str, int]  # The bytes of each other file in the folder.


def graph_inputs(inputs: Inputs) -> dict[str, np.ndarray]:
    """Returns the arrays of a chunk's graph by their names, in the order of `Inputs`."""
    text = {"text": inputs.text.tokens.astype(np.float32), "text_mask": inputs.text.mask}
    images = {f"image_{name}": each for name, each in inputs.observation.images._asdict().items()}
    return inputs.observation.body._asdict() | images | text | {"start": inputs.start, "committed": inputs.committed}


def graph_name(inputs: Inputs, in_integers: bool) -> str:
    """Returns the file of the graph that takes these inputs. Every shape is fixed, which suits TensorRT."""
    images = inputs.observation.images
    return f"chunk_{images.place.shape[2]}_cameras_{images.pixels.shape[1]}_images{'_cpu' * in_integers}.onnx"


class Graphs:
    """Opens a folder's graphs on first use, and runs them."""

    def __init__(self, folder: Path, providers: Sequence[Any] | None, quantised: bool) -> None:
        # ONNX Runtime reports to its maker unless this is set before its import.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        try:
            import onnxruntime
        except ImportError:
            raise LbmError("An ONNX export needs ONNX Runtime. Install it: pip install './client[onnx]'.") from None
        self._folder = folder
        self._runtime = onnxruntime
        self._sessions: dict[str, Any] = {}
        available = onnxruntime.get_available_providers()
        self._providers = list(providers or [each for each in _PROVIDERS if each in available])
        names = [each if isinstance(each, str) else each[0] for each in self._providers]
        self._in_integers = quantised and names[0] == _PROVIDERS[-1]
        for name in names:
            if name not in available:  # ONNX Runtime would only warn, and use the CPU.
                raise LbmError(f"providers: this ONNX Runtime has no {name}. Choose from: {', '.join(available)}.")

    def sample(self, *inputs: Any) -> Float[np.ndarray, "1 time action"]:
        """Returns the encoded action chunk for the parts of `Inputs`."""
        return self.run(graph_name(Inputs(*inputs), self._in_integers), graph_inputs(Inputs(*inputs)))

    def run(self, name: str, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        """Returns the output of the graph in the file `name`."""
        return self._session(name).run(None, dict(inputs))[0]

    def _session(self, name: str) -> Any:
        if name not in self._sessions:
            options = self._runtime.SessionOptions()
            options.intra_op_num_threads = usable_cores()
            options.log_severity_level = 3
            # Idle threads would otherwise keep the cores from the robot's control loop.
            options.add_session_config_entry("session.force_spinning_stop", "1")
            # On x86 without VNNI, the fastest 8-bit kernel overflows, which doubles the error of SigLIP's features.
            # With VNNI it is exact, and the careful kernel would take half as long again.
            if self._in_integers and name != OVERFLOW_GRAPH and self.run(OVERFLOW_GRAPH, {"rows": OVERFLOW_ROWS}).any():
                options.add_session_config_entry("session.x64quantprecision", "1")
            try:
                self._sessions[name] = self._runtime.InferenceSession(self._folder / name, options, self._providers)
            except Exception as error:  # Its errors share no base class.
                raise LbmError(
                    f"ONNX Runtime cannot open {self._folder / name} ({str(error)[-200:].strip()}). Try other "
                    "`providers` or a newer ONNX Runtime, or copy the folder again."
                ) from None
        return self._sessions[name]


class _TextEncoder(BaseTextEncoder):
    def __init__(self, folder: Path, settings: Settings, max_tokens: int, graphs: Graphs) -> None:
        self.max_tokens = max_tokens
        self.lowers = settings.lowers
        self._folder = folder
        self._settings = settings
        self._graphs = graphs

    @functools.cached_property
    def loaded(self) -> Loaded:
        import tokenizers

        try:
            tokenizer = tokenizers.Tokenizer.from_file(str(self._folder / TOKENIZER_FILE))
        except Exception:  # It raises no narrower class.
            raise incomplete(self._folder / TOKENIZER_FILE, "is missing or damaged") from None
        return Loaded(
            tokenize=lambda texts: [tokenizer.encode(text).ids for text in texts],
            forward=lambda ids, mask: self._graphs.run(TEXT_GRAPH, {"ids": ids, "mask": mask}),
            lengths=[self._settings.text_length],
            padding=self._settings.text_padding,
        )


class OnnxPolicy(BasePolicy):
    """Runs the folder of `lbm export --format onnx`, with the methods of `Policy`. Get one from `OnnxPolicy.load`."""

    @classmethod
    def load(
        cls,
        export: str | os.PathLike[str],
        *,
        robot: str | os.PathLike[str] | None = None,
        providers: Sequence[Any] | None = None,
    ) -> Self:
        """Loads an export from any place that `Policy.load` takes. `robot` is as there.

        `providers` are ONNX Runtime's execution providers. The default is any of TensorRT, CUDA and the CPU.
        """
        folder = find_policy(export)
        if not (folder / ONNX_FOLDER).is_dir():
            raise LbmError(f"{export} is no ONNX export. Make one with `lbm export --format onnx`, or use Policy.load.")
        manifest = load_json(folder / MANIFEST_FILE, BaseManifest)
        settings = load_json(folder / ONNX_FOLDER / SETTINGS_FILE, Settings)
        for name, size in settings.sizes.items():
            if not (path := folder / ONNX_FOLDER / name).is_file() or path.stat().st_size != size:
                raise incomplete(path, "is missing or damaged")
        graphs = Graphs(folder / ONNX_FOLDER, providers, settings.quantised)
        text = _TextEncoder(folder / ONNX_FOLDER, settings, manifest.model.text.max_tokens, graphs)

        policy = cls(
            manifest, load_codec(folder, manifest), functools.lru_cache(REMEMBERED_PROMPTS)(text.embed), graphs.sample
        )
        return policy.with_robot(load_robot(os.fspath(robot), None), os.fspath(robot)) if robot else policy

    def _sample_rows(self, spec: Embodiment, rows: Sequence[Row]) -> Float[np.ndarray, "batch time action"]:
        views = self._codec.settings.image_frames  # Always all, so that no second graph opens in mid-episode.
        return np.concatenate([self._sample(*self._inputs(spec, [row], views)) for row in rows])
