"""Imports a dataset: plans what is left to do, encodes episodes on several cores, and writes them in order."""

import dataclasses
import functools
from collections.abc import Collection, Iterator
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from pathlib import Path
from typing import Any

from lbm_jax.data.datasets.encoding import EncodedEpisode, Images, encode_episode
from lbm_jax.data.datasets.foreign import ABOUT, AGAIN, MAX_EPISODES, MAX_STEPS, IncompleteEpisode, natural_order
from lbm_jax.data.datasets.provenance import IMPORT_FILE, IMPORT_SPLIT, ImportNote, check_out, read_import_note
from lbm_jax.data.datasets.writer import appending
from lbm_jax.errors import LbmError, suggest
from lbm_jax.io import atomic
from lbm_jax.parallel import ordered_map, usable_cores
from lbm_jax.progress import progress_bar
from lbm_jax.tools.importers.detection import open_origin
from lbm_jax.tools.importers.origin import Origin, OriginEpisode

_MAX_WORKERS = 8  # Each has up to two encoded episodes waiting in memory.
_STEPS_PER_WORKER = 500  # A worker process is not worth starting for fewer steps.
_UNLIKE = "Leave it out with --exclude, into a new folder, or import such episodes apart."


@dataclasses.dataclass(frozen=True)
class Imported:
    """Summarises a finished import."""

    format: str
    episodes: int
    frames: int
    added: int  # Episodes, by this run.
    skipped: dict[str, str]  # A missing or incomplete file of each episode.
    left_out: dict[str, str]  # The reason for each feature.


def import_dataset(
    path: Path,
    out: Path,
    *,
    format: str | None = None,
    images: Images = "auto",
    size: int | None = None,
    episodes: slice | None = None,
    exclude: Collection[str] = (),
    skip_missing: bool = False,
    workers: int | None = None,
    topics: Path | None = None,
) -> Imported:
    """Converts the dataset at `path` to RLDS in `out`, and resumes if `out` holds part of the same import.

    `size` caps the images' shorter side, and `exclude` has the keys of features to leave out.
    """
    # A file keeps its own name, since in a Hugging Face cache it is a link to a nameless one.
    path = path.parent.resolve() / path.name if path.is_file() else path.resolve()
    format, origin = open_origin(path, format, exclude, topics)
    if topics and not origin.topics:
        raise LbmError(f"--topics is for ROS bags, and {path} is {format}. Remove it.")
    if episodes:
        origin = _part(path, origin, episodes)
    _check_origin(path, origin, exclude, skip_missing)
    left_out = dict(sorted((origin.left_out | dict.fromkeys(exclude, "--exclude")).items()))
    note = ImportNote(
        format=format,
        origin=str(path).encode(errors="replace").decode(),
        images=images,
        size=size,
        left_out=tuple(left_out),
        rate_hz=origin.rate_hz,
        topics=origin.topics,
        action_shift=origin.action_shift,
        column_names={key: names for key, names in origin.column_names.items() if key not in left_out},
        episodes={},
    )
    check_out(out, IMPORT_FILE)
    with appending(out, IMPORT_SPLIT) as appender:
        done = _already_imported(out, note, origin, appender.episodes)
        rest = [episode for episode in origin.episodes if episode.id not in done]
        planned = done | {episode.id: episode.steps for episode in rest}
        atomic.write_json(out / IMPORT_FILE, note.model_dump() | {"episodes": planned})
        skipped = {name: str(file) for name, file in origin.missing.items() if name not in done}
        workers = workers or min(usable_cores(), _MAX_WORKERS, sum(each.steps for each in rest) // _STEPS_PER_WORKER)
        encode = functools.partial(_encode, path, images, size, frozenset(left_out), skip_missing)
        with (
            closing(ordered_map(encode, rest, min(workers, len(rest)))) as results,
            progress_bar("Importing", len(planned), len(done)) as update,
        ):
            try:
                for episode in rest:
                    result = next(results)
                    if isinstance(result, str):
                        skipped[episode.id] = result
                        del planned[episode.id]
                        atomic.write_json(out / IMPORT_FILE, note.model_dump() | {"episodes": planned})
                    else:
                        appender.add(f"{path}, episode {episode.id}", result, _UNLIKE)
                    update(appender.episodes)
            except BrokenProcessPool:
                raise LbmError(f"{path}: a worker died, as when memory runs out. Go on with --workers 1.") from None
    if not planned:
        raise LbmError(f"{path}: no episode is whole. Without --skip-missing, the import says what the first lacks.")
    return Imported(format, len(planned), sum(planned.values()), len(planned) - len(done), skipped, left_out)


def _part(path: Path, origin: Origin, episodes: slice) -> Origin:
    """Keeps a range of episodes. Missing ones are counted too, so that a range does not move as a download grows."""
    ids = sorted([*(episode.id for episode in origin.episodes), *origin.missing], key=natural_order)
    wanted = set(ids[episodes])
    if not wanted:
        raise LbmError(f"--episodes: {path} has {len(ids)} episodes. Give a range within 0:{len(ids)}.")
    return dataclasses.replace(
        origin,
        episodes=[episode for episode in origin.episodes if episode.id in wanted],
        missing={name: file for name, file in origin.missing.items() if name in wanted},
    )


def _check_origin(path: Path, origin: Origin, exclude: Collection[str], skip_missing: bool) -> None:
    if origin.missing and not (skip_missing and origin.episodes):
        remedy = f"Download it, or pass --skip-missing to import the {len(origin.episodes)} whole episodes."
        if not origin.episodes:
            remedy = "No episode is whole, so --skip-missing finds none. Download more, or --exclude an absent camera."
        raise LbmError(f"{next(iter(origin.missing.values()))} is missing. {remedy}")
    if not 0 < len(origin.episodes) <= MAX_EPISODES:
        raise LbmError(f"{path} has {len(origin.episodes)} episodes. Give a dataset of 1 to {MAX_EPISODES}.")
    for episode in origin.episodes:
        if not 0 < episode.steps <= MAX_STEPS:
            raise LbmError(f"{path}, episode {episode.id} has {episode.steps} steps, not 1 to {MAX_STEPS}. Remove it.")
    unknown = set(exclude) - origin.left_out.keys()
    keys: set[str] = set()
    for episode in origin.episodes:
        if unknown <= keys:
            break
        keys |= {key for key, _ in episode.read()}
    for key in sorted(unknown - keys):
        raise LbmError(f"--exclude: {path} gives no feature '{key}'. {suggest(key, keys)}")


def _already_imported(out: Path, note: ImportNote, origin: Origin, count: int) -> dict[str, int]:
    if not count:
        return {}
    existing = read_import_note(out)
    if existing is None or len(existing.episodes) < count:
        raise LbmError(f"--out: {out} holds episodes that are not from an import. Name a new folder.")
    for key in ("origin", "format", "images", "size", "left_out", "rate_hz", "topics"):
        if (before := getattr(existing, key)) != (now := getattr(note, key)):
            before, now = (list(each) if isinstance(each, tuple) else each for each in (before, now))
            raise LbmError(
                f"--out: {out} holds an import whose {key} is {before}, not {now}. "
                "Repeat its path and options to continue it, or name a new folder."
            )
    done = dict(list(existing.episodes.items())[:count])
    for episode in origin.episodes:
        if done.get(episode.id, episode.steps) != episode.steps:
            raise LbmError(f"--out: episode {episode.id} has changed since its import into {out}. Name a new folder.")
    return done


def _encode(
    path: Path, images: Images, size: int | None, left_out: Collection[str], skip_missing: bool, episode: OriginEpisode
) -> EncodedEpisode | str:
    """Reads and encodes an episode. For one that is skipped, it returns the file that lacks a part of it."""
    where = f"{path}, episode {episode.id}"
    metadata = {}

    def steps() -> Iterator[tuple[str, Any]]:
        for key, value in episode.read():
            if key.startswith(ABOUT) and key not in left_out:
                metadata[key] = value
            elif key not in left_out:
                yield key, value

    try:
        # `encode_episode` reads the steps first, which fills the metadata.
        encoded = encode_episode(where, steps(), metadata, images, size)
    except IncompleteEpisode as error:
        if skip_missing:
            return str(error.file)
        raise LbmError(
            f"Episode {episode.id}: {error.cause}. Pass --skip-missing to import the whole episodes."
        ) from None
    if (count := len(next(iter(encoded.steps.values())))) != episode.steps:
        raise LbmError(f"{where} has {count} steps, but is listed with {episode.steps}. {AGAIN}")
    return encoded
