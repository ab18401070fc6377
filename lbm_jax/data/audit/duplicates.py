"""Episodes that occur twice, in one split or in two. Their stored numbers decide, since pictures get re-encoded."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from lbm_jax.data.audit import findings
from lbm_jax.data.audit.findings import Finding, some
from lbm_jax.data.audit.sample import kept_episodes, numbers
from lbm_jax.data.frames import Source
from lbm_jax.data.index import Index
from lbm_jax.data.indexing import is_numbers
from lbm_jax.data.metadata import read_dataset


def duplicates(source: Source) -> Iterator[Finding]:
    index, spec = source.index, source.spec
    stored = [key for key, each in index.split.step_features.items() if is_numbers(each)]
    mapped = {key for part in ("state", "action") for _, each in findings.declared(source, part) for key in each.key}
    keys = sorted(mapped) if mapped <= set(stored) else stored  # A transform may read any of them.
    episodes = kept_episodes(source)
    first_with: dict[bytes, int] = {}
    copies = {
        episode: first
        for episode, digest in _digests(index, keys, episodes[index.in_split(episodes, spec.split)].tolist())
        if (first := first_with.setdefault(digest, episode)) != episode
    }
    if copies:
        found, held_out = numbers(source, np.array(list(copies))), set(source.selection.episodes("held_out").tolist())
        leaked = sum((copy in held_out) != (first in held_out) for copy, first in copies.items())
        message = f"Earlier episodes are repeated by {some(found, 'episode')}."
        message += f" {leaked} of them are both trained on and held out." * bool(leaked)
        yield Finding("duplicate_episodes", message, "Leave them out:", findings.exclude(source, found), found)
    for name, split in read_dataset(index.split.folder).splits.items():
        if name == spec.split or not split.shards:
            continue
        other, count = Index(split), sum(shard.episodes for shard in split.shards)
        digests = [digest for _, digest in _digests(other, keys, range(count))]
        if name == spec.held_out_split and (repeats := len(digests) - len(set(digests))):
            message = f"{repeats:,} of the {count:,} episodes of the split '{name}' repeat earlier ones."
            advice = f"They count twice in the held-out loss. To validate on a share of '{spec.split}':"
            yield Finding("duplicate_episodes", message, advice, findings.exclude(source, ()))
        shared = [first_with[digest] for digest in digests if digest in first_with]
        if not shared:
            continue
        found = numbers(source, np.array(shared))
        message = f"{len(shared):,} of the {count:,} episodes of the split '{name}' are also in '{spec.split}'."
        if len(found) <= len(first_with) / 2:
            advice, fix = f"A loss on '{name}' is held out only without them:", findings.exclude(source, found)
        else:
            advice = f"A loss on '{name}' is not held out. Validate on a share of '{spec.split}' only:"
            key, value = (
                ("held_out_split", None) if name == spec.held_out_split else ("held_out", spec.held_out or 0.05)
            )
            fix = findings.set_key(source, key, value)
        yield Finding("split_overlap", message, advice, fix, found)


def _digests(index: Index, keys: Sequence[str], episodes: Iterable[int]) -> Iterator[tuple[int, bytes]]:
    """Episodes in which nothing changes are alike by chance, and are left out."""
    starts, columns = index.episode_starts, [index.column(key) for key in keys]
    for episode in episodes:
        values = [column[starts[episode] : starts[episode + 1]] for column in columns]
        if any((each != each[:1]).any() for each in values):
            yield episode, hashlib.blake2b(b"".join(each.tobytes() for each in values), digest_size=16).digest()
