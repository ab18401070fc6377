"""Episodes that occur twice, in one split or in two. Their stored numbers decide, since images get re-encoded."""

from collections.abc import Iterator

import numpy as np

from lbm_jax.data.audit import findings
from lbm_jax.data.audit.findings import Finding
from lbm_jax.data.audit.sample import kept_episodes, numbers
from lbm_jax.data.frames import Source
from lbm_jax.data.holdout import episode_digests, first_copies, held_out_share
from lbm_jax.data.index import Index
from lbm_jax.data.metadata import read_dataset


def duplicates(source: Source) -> Iterator[Finding]:
    index = source.index
    spec = source.spec
    episodes = kept_episodes(source)
    episodes = episodes[index.in_split(episodes, spec.split)]
    digests = episode_digests(index, spec)[episodes]
    is_copy = first_copies(digests) != np.arange(len(episodes))
    if is_copy.any():
        found = numbers(source, episodes[is_copy])
        message = f"Earlier episodes are repeated by {source.name_episodes(found)}."
        advice = "They count more than once. Leave them out:"
        yield Finding("duplicate_episodes", message, advice, findings.exclude(source, found), found)
    for name, split in read_dataset(index.split.folder).splits.items():
        if name == spec.split or not split.shards:
            continue
        others = episode_digests(Index(split), spec)
        count = len(others)
        if name == spec.held_out_split and (repeats := (first_copies(others) != np.arange(count)).sum()):
            message = f"{repeats:,} of the {count:,} episodes of the split '{name}' repeat earlier ones."
            advice = f"They count twice in the held-out loss. To validate on a share of '{spec.split}':"
            yield Finding("duplicate_episodes", message, advice, findings.exclude(source, ()))
        shared = others[np.isin(others, digests) & (others != 0)]
        if not len(shared) or (name == spec.held_out_split and spec.group_duplicates):  # Then each is used only once.
            continue
        found = numbers(source, episodes[np.isin(digests, shared)])
        message = f"{len(shared):,} of the {count:,} episodes of the split '{name}' are also in '{spec.split}'."
        if len(found) <= len(episodes) / 2:
            advice = f"A loss on '{name}' is held out only without {source.name_episodes(found)}:"
            fix = findings.exclude(source, found)
        else:
            advice = f"A loss on '{name}' is not held out. Validate on a share of '{spec.split}' only:"
            share = findings.set_key(source, "held_out", held_out_share(index, spec) or 0.05)
            fix = findings.exclude(source, ()) if name == spec.held_out_split else share
        yield Finding("split_overlap", message, advice, fix, found)
