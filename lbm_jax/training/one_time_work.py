"""A run's one-time work, spread over the job's processes and left in the cache that they share."""

import dataclasses
from typing import Any

import jax

from lbm_jax.data.datasets.index import index_shards, is_indexed
from lbm_jax.data.mixture import present
from lbm_jax.data.mixture_spec import Node, load_mixture
from lbm_jax.data.sources.access import Access
from lbm_jax.data.sources.source import PlannedSource
from lbm_jax.errors import BucketOutage, HubOutage, retryable
from lbm_jax.model.encoders import hub
from lbm_jax.model.encoders.text_cache import embed_together
from lbm_jax.runtime import distributed
from lbm_jax.training.config import TrainConfig
from lbm_jax.training.preparation import Prepared, prepare
from lbm_jax.training.sharding import make_mesh


def index_together(mixture: str | Node, access: Access) -> None:
    """Indexes this process's share of the mixture's shards, and waits for the others. All must call it."""
    tree = present(load_mixture(mixture) if isinstance(mixture, str) else mixture, access)
    splits = [PlannedSource.load(path, access).split for path in tree.sources().values()]
    dealt = 0
    for split in splits:
        if not is_indexed(split):
            own = split.shards[(jax.process_index() - dealt) % jax.process_count() :: jax.process_count()]
            list(index_shards(dataclasses.replace(split, shards=own)))  # Opening the source reports a damaged shard.
        dealt += len(split.shards)
    distributed.wait_for_all("indexed")


def share_encoders(prepared: Prepared, *, is_new: bool) -> None:
    """Copies the run's encoders into the cache. A resume or a fine-tune has its image encoder's weights already."""
    hub.share(prepared.encoder.pretrained, pinned=is_new)
    if is_new and (reference := prepared.manifest.image_encoder):
        hub.share(hub.locate(reference.name, reference.revision, "image"))


@retryable(BucketOutage, HubOutage)
def prepare_all(config: TrainConfig, access: Access) -> dict[str, Any]:
    """Does all the one-time work of a config's run, and summarises it. Every process of the job must call it."""
    index_together(config.mixture, access)
    with distributed.process_0_first():
        prepared = prepare(config, access, make_mesh(1, config.batch_size, jax.local_devices()[:1]), None, None)
        for source in prepared.mixture.sources:
            source.digest()
        share_encoders(prepared, is_new=True)
    embed_together(prepared.encoder, prepared.batches.instructions)
    encoders = prepared.manifest.text_encoder, prepared.manifest.image_encoder
    return {
        "sources": len(prepared.mixture.sources),
        "frames": sum(source.frame_count("training") for source in prepared.mixture.sources),
        "instructions": sum(map(bool, prepared.batches.instructions)),
        "encoders": {each.name: each.revision for each in encoders if each},
    }
