"""One source under review: its episodes, the audit's findings, and the file that the decisions go to."""

import os
from pathlib import Path
from typing import Any, Literal

import numpy as np
from jaxtyping import Int
from pydantic import NonNegativeInt

from lbm_jax.data.datasets.base import Dataset
from lbm_jax.data.sources.curation import Decision, Review, change_decision, decisions_so_far, review_path
from lbm_jax.data.sources.source import Source, open_dataset_of
from lbm_jax.errors import LbmError
from lbm_jax.io import storage
from lbm_jax.io.schema import Schema, on_one_line
from lbm_jax.tools.audit.faults import Survey
from lbm_jax.tools.audit.findings import Finding
from lbm_jax.tools.audit.report import find_faults
from lbm_jax.tools.audit.sample import sampled_steps
from lbm_jax.tools.review.playback import Playback

PAGE_EPISODES = 50

Show = Literal["all", "flagged", "decided"] | int  # Or the number of a finding.


class Cursor(Schema):
    """Points to an episode, or with `by` to the listed one after or before it.

    It stays valid when the list shrinks or the dataset grows.
    """

    split: str
    episode: NonNegativeInt
    by: Literal[-1, 0, 1] = 0


class Desk:
    """Serves one source's review. An episode's `place` is its position in the source's index.

    The review file is read again on every use, since others may write to it.
    """

    def __init__(self, source: Source, decisions: Path | None) -> None:
        """Prepares the review. `source` must have been opened with no review applied."""
        self._source = source
        self._playback = Playback(source)
        index = source.index
        own = review_path(source.path, source.spec, index.split.folder)
        if not isinstance(path := decisions or own, Path):
            raise LbmError(f"{path} is in a bucket, where no review is written. Pass --decisions with a local file.")
        self.path = _writable(path.resolve())
        applied = source.spec.review is not False and storage.absolute(own) == self.path
        key = f"review: {on_one_line(str(self.path))}"
        self.notes = [] if applied else [f"Training applies these decisions only if the source's file has `{key}`."]
        Review(index, self.path, list(self._decisions().values()))  # It refuses the review of another dataset.
        self._lengths = np.diff(index.episode_starts)
        self._numbers = index.episode_numbers(np.arange(len(self._lengths)))
        self._in_split = index.in_split(np.arange(len(self._lengths)), source.spec.split)
        self._findings: list[Finding] = []

    def audit(self) -> None:
        """Runs the audit, so that the page can flag episodes. If it fails, the error becomes a note."""
        try:
            self._findings = find_faults(self._source, Survey(self._source), sampled_steps(self._source))
        except LbmError as error:  # The episode at fault can still be rejected.
            self.notes.append(f"The audit stopped: {error}")

    def describe(self) -> dict[str, Any]:
        """Returns the source's name, rate, review file, notes and findings, for the page."""
        findings = [
            {
                "kind": each.kind,
                "message": each.message,
                "advice": each.advice,
                "fix": f"{each.fix.where}:\n{each.fix.yaml}",
                "episodes": len(each.episodes),
            }
            for each in self._findings
        ]
        about = {"name": self._source.name, "split": self._source.spec.split, "rate": self._source.rate_hz}
        return about | {"file": str(self.path), "notes": self.notes, "findings": findings}

    def page(self, show: Show, at: Cursor | None) -> dict[str, Any]:
        """Lists the page that has the cursor's episode, or else the first page.

        `chosen` is that episode's place, or None past an end of the list. With no `by`, `show` cannot hide it.
        """
        decisions = self._decisions()
        places = self._shown(show, decisions)
        position = 0
        if at:
            place = self._place(at.split, at.episode)
            places = places if at.by else np.union1d(places, [place])
            position = int(np.searchsorted(places, place + (at.by > 0))) - (at.by < 0)
        pages = max(1, -(-len(places) // PAGE_EPISODES))
        page = int(np.clip(position // PAGE_EPISODES, 0, pages - 1))
        rows = [self._row(place, decisions) for place in places[page * PAGE_EPISODES :][:PAGE_EPISODES].tolist()]
        chosen = int(places[position]) if 0 <= position < len(places) else None
        return {"page": page, "pages": pages, "count": len(places), "rows": rows, "chosen": chosen}

    def episode(self, place: int) -> dict[str, Any]:
        """Returns an episode's row in the list, with its timeline."""
        self._check(place)
        return self._row(place, self._decisions()) | self._playback.timeline(place)

    def images(self, place: int, step: int) -> dict[str, str]:
        """Returns one step's images as data URLs, by camera."""
        self._check(place, step)
        return self._playback.images(self._source.index.episode_starts[place] + step)

    def decide(self, before: Decision, after: Decision) -> dict[str, Any]:
        """Saves the decision `after` if the stored one is still `before`, and returns it as JSON."""
        if after.identity != before.identity or after.steps != self._lengths[self._place(*after.identity)]:
            raise LbmError("The page shows another episode than the server has. Reload it.")
        change_decision(self.path, self._dataset(), before, after)
        return after.model_dump(mode="json")

    def _decisions(self) -> dict[tuple[str, int], Decision]:
        return decisions_so_far(self.path, self._dataset())

    def _dataset(self) -> Dataset:
        """Opens the dataset again, since others may have decided on episodes that were appended since the start."""
        return open_dataset_of(self._source.path, self._source.spec, self._source.index.split.folder)

    def _identity(self, place: int) -> tuple[str, int]:
        spec = self._source.spec
        return spec.split if self._in_split[place] else str(spec.held_out_split), int(self._numbers[place])

    def _place(self, split: str, episode: int) -> int:
        for place in np.flatnonzero(self._numbers == episode).tolist():
            if self._identity(place) == (split, episode) and self._lengths[place]:
                return int(place)
        raise LbmError(f"There is no episode {episode} in '{split}'.")

    def _check(self, place: int, step: int = 0) -> None:
        if place >= len(self._lengths) or step >= self._lengths[place]:
            raise LbmError("The page asks for a step that the dataset does not have. Reload it.")

    def _shown(self, show: Show, decisions: dict[tuple[str, int], Decision]) -> Int[np.ndarray, " places"]:
        places = np.flatnonzero(self._lengths)
        if show == "all":
            return places
        if show == "decided":
            return places[[self._identity(place) in decisions for place in places.tolist()]]
        named = [n for number, each in enumerate(self._findings) if show in ("flagged", number) for n in each.episodes]
        return places[self._in_split[places] & np.isin(self._numbers[places], named)]

    def _row(self, place: int, decisions: dict[tuple[str, int], Decision]) -> dict[str, Any]:
        split, number = identity = self._identity(place)
        decision = decisions.get(identity) or Decision(split=split, episode=number, steps=int(self._lengths[place]))
        return {
            "place": place,
            "origin": self._source.origin_id(number) if self._in_split[place] else None,
            "instruction": self._playback.first_instruction(place),
            "failed": self._playback.has_failed(place),
            "findings": [
                n for n, each in enumerate(self._findings) if self._in_split[place] and number in each.episodes
            ],
            "decision": decision.model_dump(mode="json"),
        }


def _writable(path: Path) -> Path:
    if path.is_dir():
        raise LbmError(f"{path} is a folder. Name a file for the decisions, such as {path / 'review.json'}.")
    folder = next(each for each in path.parents if each.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise LbmError(f"Cannot write {path}. Pass --decisions with a file in a folder of your own.")
    return path
