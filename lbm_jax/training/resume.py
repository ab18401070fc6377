"""What a resume takes from the stored run in place of today's defaults: its config, its codec and its statistics."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import safetensors.numpy

from lbm_jax.data.mixture import Mixture
from lbm_jax.data.sources.access import Access
from lbm_jax.io import storage
from lbm_jax.io.differences import compare
from lbm_jax.io.schema import validate
from lbm_jax.policy.manifest import POLICY_FOLDER, STATISTICS_FILE
from lbm_jax.progress import notice
from lbm_jax.robot.codec import Codec, CodecSettings
from lbm_jax.robot.layout import Layout
from lbm_jax.robot.statistics import Statistics
from lbm_jax.training.config import TrainConfig, leaves, set_key
from lbm_jax.training.run_folder import RunFolder
from lbm_jax.training.run_record import SOURCE_MAY_CHANGE, RunRecord

# These describe a job and its machines, so each command sets them anew.
_OF_THE_JOB = "workers", "fsdp", "wandb"
_SHOWN = 6


def resumed_config(config: TrainConfig, stored: TrainConfig, where: object) -> TrainConfig:
    """Returns the stored config, with the keys that the user states in `config`. `where` is the stored one's file."""
    values = stored.model_dump(include=set(TrainConfig.model_fields))
    values |= {key: getattr(config, key) for key in _OF_THE_JOB}
    for keys, value in leaves(config.model_dump(exclude_unset=True)):
        set_key(values, ".".join(keys), value, str(where))
    return validate(f"{where} with the command's keys", TrainConfig, values)


def report_kept(what: str, kept: TrainConfig, today: TrainConfig) -> None:
    """Prints where the `kept` config differs from `today`, which a new run would get. `what` names its owner."""
    if found := list(compare(kept.model_dump(), today.model_dump(), where="a new one gets")):
        more = f", and {len(found) - _SHOWN} more" if len(found) > _SHOWN else ""
        notice(f"The {what} keeps the config that it began with: {', '.join(found[:_SHOWN])}{more}.")


def resumed_access(access: Access | None, record: RunRecord | None) -> Access:
    """Returns an access that opens the sources as the run did, with the same held-out split."""
    mappings = record.mappings if record else {}
    stored = {name: each.model_dump(mode="json") for name, each in mappings.items()}
    return dataclasses.replace(access or Access(), stored=stored) if stored else access or Access()


def data_digest(statistics: Mapping[str, np.ndarray], instructions: Sequence[str]) -> str:
    """Returns a digest of a run's normalisation statistics and instructions."""
    content = b"".join(array.tobytes() for array in statistics.values()) + json.dumps(instructions).encode()
    return hashlib.sha256(content).hexdigest()[:16]


@dataclasses.dataclass(frozen=True)
class StoredCodec:
    """Holds a run's codec, as its record and its policy store it."""

    record: RunRecord
    arrays: Mapping[str, np.ndarray]  # The statistics. It is empty if the policy is missing or damaged.

    @classmethod
    def read(cls, run: RunFolder, record: RunRecord) -> Self:
        """Reads the statistics from the run's policy, or none if they are missing or damaged."""
        name = f"{POLICY_FOLDER}/{STATISTICS_FILE}"
        if not run.has(name):
            return cls(record, {})
        with storage.open_stream(run.place / name) as file:
            content = file.read()
        try:
            return cls(record, safetensors.numpy.load(content))
        except safetensors.SafetensorError:
            return cls(record, {})

    def codec_for(self, mixture: Mixture, settings: CodecSettings) -> Codec | None:
        """Returns the stored codec, or None unless it was fitted to the same frames, for the same horizon."""
        record = self.record
        if (settings.horizon, settings.normalisation) != (record.codec.horizon, record.codec.normalisation):
            return None
        if [each.name for each in mixture.sources] != list(record.mappings):
            return None
        robots = {each.name: each for each in record.layout.embodiments}
        ignored: Any = SOURCE_MAY_CHANGE | {"description"}
        for source in mixture.sources:
            robot = robots.get(source.embodiment.name)
            mapping = record.mappings[source.name].model_dump(exclude=ignored)
            if not robot or not robot.is_same(source.embodiment) or mapping != source.spec.model_dump(exclude=ignored):
                return None
            if record.data[source.name] != source.digest():
                return None
        robots |= {each.name: each for each in mixture.embodiments}
        try:
            statistics = {name: Statistics.from_arrays(self.arrays, f"{name}/") for name in robots}
        except KeyError:
            return None
        codec = Codec(Layout.of(list(robots.values()), settings.padded_columns), statistics, settings)
        rows = {"": 0}
        for source in mixture.sources:
            source.instructions(rows)
        # A job that changed the data may have ended before it replaced the policy.
        return codec if data_digest(codec.statistics_arrays(), list(rows)) == record.data_digest else None
