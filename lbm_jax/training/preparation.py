"""Opens a run's data and encoders, and describes them."""

import collections
import dataclasses
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float

from lbm_jax.data.datasets.image_reader import read_samples
from lbm_jax.data.fitting import extend_codec
from lbm_jax.data.loader import Batches, SampleTransform
from lbm_jax.data.mixture import Mixture, open_mixture
from lbm_jax.data.sources.access import Access
from lbm_jax.data.sources.source import Source
from lbm_jax.io import plugins
from lbm_jax.io.upgrades import SOURCE_KEYS
from lbm_jax.model.config import ModelConfig
from lbm_jax.model.encoders import hub
from lbm_jax.model.encoders.choice import ImageEncoderReference, configured_encoder, describe_checkpoint
from lbm_jax.model.encoders.text import TextEncoder
from lbm_jax.model.params import Weights
from lbm_jax.policy.bundle import Bundle, Manifest
from lbm_jax.policy.manifest import TextEncoderReference, TrainedSource
from lbm_jax.progress import notice
from lbm_jax.robot.codec import Codec, CodecSettings
from lbm_jax.robot.envelope import Envelope
from lbm_jax.robot.layout import Layout
from lbm_jax.robot.letterbox import Bars, find_bars
from lbm_jax.training.config import TrainConfig
from lbm_jax.training.finetuning.tuning import Tuning
from lbm_jax.training.parameter_rules import ParameterRules, Rule
from lbm_jax.training.resume import StoredCodec, data_digest
from lbm_jax.training.run_record import RunRecord, describe_start
from lbm_jax.training.sharding import count_microbatches, own_shards

_FRAMES_FOR_BARS = 4  # The frames of each source that are searched for black bars.


@dataclasses.dataclass(frozen=True)
class Prepared:
    """Holds what a run needs before its first step: its data, codec, text encoder and policy manifest."""

    mixture: Mixture
    codec: Codec
    batches: Batches  # This process's part of them.
    encoder: TextEncoder
    manifest: Manifest
    rules: Sequence[Rule]  # A fine-tune's parameter rules.
    base: Bundle | None  # The policy whose weights a fine-tune starts from.

    @property
    def text_folder(self) -> Path | None:
        return self.encoder.pretrained.folder if self.manifest.text_encoder.contained else None

    def starting_weights(self) -> Weights:
        """Returns the base's weights at this run's sizes, or none if there is no base."""
        if not self.base:
            return {}
        return self.manifest.skeleton().module.resize_weights(self.base.weights, self.base.manifest.model)

    def name_sample(self, source: int, frame: int) -> dict[str, str | int]:
        """Names the source, episode and frame of a sample, for messages and logs."""
        return self.mixture.sources[source].name_frame(frame)

    def record(self, config: TrainConfig, start: int, recipe: str) -> RunRecord:
        """Returns the run's record for a job that starts at the step `start`. `recipe` names its built-in config."""
        return RunRecord(
            **dict(config),
            sources=self.manifest.sources,
            mappings={source.name: source.spec for source in self.mixture.sources},
            layout=self.codec.layout,
            codec=self.codec.settings,
            data_digest=data_digest(self.codec.statistics_arrays(), self.batches.instructions),
            data={source.name: source.digest() for source in self.mixture.sources},
            text_encoder=self.manifest.text_encoder,
            image_encoder=self.manifest.image_encoder,
            tuning=self.manifest.tuning,
            id=uuid.uuid4().hex[:16],
            starts=(describe_start(start),),
            recipe=recipe,
        )


def prepare(
    config: TrainConfig,
    access: Access | None,
    mesh: Mesh,
    before: RunRecord | None,
    tuning: Tuning | None,
    widest: Sequence[Float[np.ndarray, " sources"]] = (),
    stored: StoredCodec | None = None,
) -> Prepared:
    """Opens a run's mixture and encoders, and builds its codec, batches and manifest.

    `before` is a resumed run's record. `widest` has further sampling probabilities that the image capacity must cover.
    `stored` is the codec to keep, as far as the model and the data are still those that it was made for.
    """
    config.check_feature_cache()
    microbatches = count_microbatches(mesh.size, config.batch_size, config.microbatch)
    if microbatches > 1 and 2 * (rows := config.batch_size // mesh.size // microbatches) < config.microbatch:
        notice(f"Microbatches must be equal, so each has only {rows} samples. A rounder batch_size would be faster.")
    mixture = open_mixture(tuning.mixture(config) if tuning else config.mixture, access)
    model = config.model
    if tuning:
        encoder = tuning.base.text_encoder()
        image = tuning.base.manifest.image_encoder
        inputs = model.codec_settings.model_dump(include={"image_size", "history", "history_seconds", "history_images"})
        settings = tuning.base.codec.settings.model_copy(update=inputs)
    else:
        # A resumed run keeps its encoder's revision, even if the hub has moved on.
        revision = before.text_encoder.revision if before and before.model.text.encoder == model.text.encoder else None
        encoder = TextEncoder(hub.locate(model.text.encoder, revision), model.text.max_tokens, model.text.fold_case)
        image = _image_encoder(config, before)
        spec = image.spec if image else configured_encoder(model.image)
        settings = model.codec_settings.model_copy(update={"image_filter": spec.filter})
    codec = _codec(config, mixture, settings, image, tuning, stored)
    batches = Batches(
        mixture,
        codec,
        size=config.batch_size,
        seed=config.seed,
        block_frames=config.block_frames,
        shards=mesh.size * microbatches,
        own=own_shards(mesh, microbatches),
        history_dropout=config.flow.history_dropout,
        widest=widest,
        transform=_transform(config.sample_transform),
    )
    manifest = _describe(config, _sizes(model, mixture, before, tuning), mixture, codec, encoder, image)
    if not tuning:
        return Prepared(mixture, codec, batches, encoder, manifest, (), None)
    manifest = tuning.describe(manifest)
    rules = tuning.rules(manifest)
    tuning.check_trains(ParameterRules.of(manifest.skeleton(), config, rules))
    return Prepared(mixture, codec, batches, encoder, manifest, rules, tuning.start)


def _transform(name: str) -> SampleTransform | None:
    return plugins.instantiate("sample_transform", name, SampleTransform) if name else None


def _codec(
    config: TrainConfig,
    mixture: Mixture,
    settings: CodecSettings,
    image: ImageEncoderReference | None,
    tuning: Tuning | None,
    stored: StoredCodec | None,
) -> Codec:
    if tuning and tuning.keeps_codec:
        return tuning.base.codec
    if stored and (stored.record.model.codec_settings, stored.record.image_encoder) == (
        config.model.codec_settings,
        image,
    ):
        settings = stored.record.codec
    if stored and (codec := stored.codec_for(mixture, settings)):
        return codec
    trained = tuning.start.codec if tuning and tuning.start else None
    fitted = extend_codec(settings, trained, mixture)
    # A run whose policy is gone may have had no bounds. Its digest tells whether the other statistics match.
    unbounded = {key: array for key, array in fitted.statistics_arrays().items() if not key.endswith("/bounds")}
    return (stored and StoredCodec(stored.record, unbounded).codec_for(mixture, settings)) or fitted


def _image_encoder(config: TrainConfig, before: RunRecord | None) -> ImageEncoderReference | None:
    """Describes the pretrained image encoder, if any. A resume needs no file of it: the checkpoint has its weights."""
    image = config.model.image
    if before and all(
        getattr(before.model.image, key) == getattr(image, key) for key in ("encoder", "pretrained", "size")
    ):
        stored = before.image_encoder
        return stored and stored.model_copy(update={"spec": stored.spec.with_skip(image.skip)})
    return describe_checkpoint(image) if image.checkpoint else None


def _sizes(model: ModelConfig, mixture: Mixture, before: RunRecord | None, tuning: Tuning | None) -> ModelConfig:
    """Widens the model for the robots that the run began with. A later change must not start its weights anew."""
    layout = Layout.of(mixture.embodiments)
    if before and not tuning:
        layout = before.changes[0].layout if before.changes else before.layout
    sizes = model.spanning(layout.width("action"), keep_width=bool(tuning and tuning.start))
    if model.widen and sizes.width < layout.width("action"):
        notice(
            f"Warning: the policy has a width of {sizes.width}, and the action has {layout.width('action')} columns. "
            "It cannot move them all independently. Start from a wider policy, or use --scratch."
        )
    return sizes


def _describe(
    config: TrainConfig,
    model: ModelConfig,
    mixture: Mixture,
    codec: Codec,
    encoder: TextEncoder,
    image: ImageEncoderReference | None,
) -> Manifest:
    names = codec.layout.names
    pretrained = encoder.pretrained
    sources = [
        TrainedSource(
            name=source.name,
            embodiment=source.embodiment.name,
            probability=phases[0],
            schedule=dict(zip(mixture.phase_starts[1:], phases[1:], strict=True)),
            episodes=source.episode_count("training"),
            frames=source.frame_count("training"),
            simulated=source.recording,
            source_keys=source.spec.model_dump(include=set(SOURCE_KEYS)),
            **_describe_cameras(source),
        )
        for source, phases in zip(mixture.sources, mixture.phases.T, strict=True)
    ]
    return Manifest(
        model=model,
        layout=codec.layout,
        codec=codec.settings,
        text_encoder=TextEncoderReference(
            name=pretrained.name, revision=pretrained.revision, features=encoder.features
        ),
        image_encoder=image,
        default_embodiment=names[0] if len(names) == 1 else None,
        mixture=config.mixture,
        sources=tuple(sources),
        step=0,
        envelopes=_envelopes(mixture),
        bars={name: _find_bars(mixture, name) for name in names if name in {each.embodiment for each in sources}},
    )


def _envelopes(mixture: Mixture) -> dict[str, Envelope]:
    found: dict[str, Envelope] = {}
    for source in mixture.sources:
        name = source.embodiment.name
        found[name] = found[name].merged(source.envelope) if name in found else source.envelope
    return found


def _describe_cameras(source: Source) -> dict[str, Any]:
    sets = source.camera_sets()
    return {
        "cameras": tuple(camera for camera in source.spec.cameras if any(camera in each for each in sets)),
        "camera_sets": sets if len(sets) > 1 else (),
        "placeholders": source.placeholders.cameras,
    }


def _find_bars(mixture: Mixture, embodiment: str) -> dict[str, Bars]:
    """Finds the cameras whose images have black bars in every source of the robot."""
    images = collections.defaultdict(list)
    for source in mixture.sources:
        if source.embodiment.name == embodiment:
            frames = source.draw("training", _FRAMES_FOR_BARS, np.random.default_rng(0))
            for sample in read_samples(source.real_images(frames)):
                for camera, image in sample.items():
                    images[camera].append(image)
    return {camera: bars for camera, each in images.items() if (bars := find_bars(each))}
