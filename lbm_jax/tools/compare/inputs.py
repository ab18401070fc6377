"""Finds out what each EVAL is, and reads it."""

import collections
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import pydantic

from lbm_jax.errors import LbmError
from lbm_jax.evaluation.log import LOG_FILE, Case, Log, read_log
from lbm_jax.io.schema import Schema, read_json, validate
from lbm_jax.tools.compare.spreadsheet import read_spreadsheet
from lbm_jax.tools.compare.trials import (
    MAX_CASES,
    MAX_POLICIES,
    MAX_TRIALS,
    Entry,
    Spellings,
    Trials,
    Video,
    distinct_names,
    folded,
    printable,
)


class _Lenient(Schema):
    """Allows unknown keys, since releases add keys to what `lbm eval --json` prints."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        return data


class _Count(_Lenient):
    embodiment: str
    task: str
    episodes: pydantic.PositiveInt
    successes: pydantic.NonNegativeInt

    @pydantic.model_validator(mode="after")
    def _check_count(self) -> Self:
        if self.successes > self.episodes:
            raise ValueError("it has more successes than episodes. Save `lbm eval --json` again")
        return self


class _Printed(_Lenient):
    results: tuple[_Count, ...] = pydantic.Field(min_length=1)
    log: str | None = None


def read_entries(paths: Sequence[Path]) -> tuple[list[Entry], list[str]]:
    """Reads the evaluations, and returns their entries with distinct names, and any warnings."""
    entries: list[Entry] = []
    warnings: list[str] = []
    spellings = Spellings()
    for path in paths:
        found = [_respelled(each, spellings) for each in _read(path, spellings, warnings)]
        if any(each.source.samefile(found[0].source) for each in entries):
            raise LbmError(f"{path}: {found[0].source} is given twice. Name each evaluation once.")
        entries += found
        if len(entries) > MAX_POLICIES:
            raise LbmError(f"{path}: policy: more than the limit of {MAX_POLICIES} in all. Compare fewer at once.")
        if len({case for each in entries for case in each.cases}) > MAX_CASES:
            raise LbmError(f"{path}: task: more than the limit of {MAX_CASES} robots and tasks. Compare fewer at once.")
    warnings += spellings.warnings()
    named = zip(entries, distinct_names(entries), strict=True)
    return [dataclasses.replace(entry, name=name) for entry, name in named], warnings


def _respelled(entry: Entry, spellings: Spellings) -> Entry:
    """Gives robots and tasks their first spellings, unless the entry itself has two that differ only in case."""
    if len({(folded(robot), folded(task)) for robot, task in entry.cases}) < len(entry.cases):
        return entry
    cases = {
        (spellings.first("robot", robot), spellings.first("task", task)): trials
        for (robot, task), trials in entry.cases.items()
    }
    return dataclasses.replace(entry, cases=cases)


def _read(path: Path, spellings: Spellings, warnings: list[str]) -> list[Entry]:
    if path.is_dir():
        folder = path if (path / LOG_FILE).is_file() else _newest_log(path)
        return [_logged(folder, read_log(folder))]
    if not path.is_file():
        raise LbmError(f"{path} is not a file or a folder. Name a log of `lbm eval`, a run, or a CSV file.")
    with path.open("rb") as file:
        opens_object = file.read(64).lstrip(b"\xef\xbb\xbf\xff\xfe\0 \r\n").startswith(b"{")
    if not opens_object and path.suffix.lower() != ".json":
        return read_spreadsheet(path, spellings)
    data = read_json(path)
    if isinstance(data, dict) and "cases" in data:
        return [_logged(path.parent if path.name == LOG_FILE else path, validate(path, Log, data))]
    return [_printed(path, validate(path, _Printed, data), warnings)]


def _newest_log(run: Path) -> Path:
    logs = [each for each in run.glob(f"evals/*/{LOG_FILE}") if re.match(r"\d{8}-\d{6}", each.parent.name)]
    if not logs:
        raise LbmError(f"{run} has no {LOG_FILE}, and no dated log in evals/. Name the folder that `lbm eval` printed.")
    return max(logs, key=lambda each: (each.parent.name[:15], each.stat().st_mtime_ns, each)).parent


def _printed(path: Path, printed: _Printed, warnings: list[str]) -> Entry:
    counts = [(each.embodiment, each.task, each.episodes, each.successes) for each in printed.results]
    _check_size(path, [each[:3] for each in counts])
    problem = "it names no log"
    if printed.log:
        try:
            log = read_log(Path(printed.log))
        except LbmError:
            problem = f"its log {printable(printed.log)} is gone or cannot be read"
        else:
            if sorted(counts) == sorted(map(_counts, log.cases)):
                return _logged(Path(printed.log), log)
            problem = f"its log {printable(printed.log)} has other counts"
    warnings.append(f"{path}: {problem}. Only its counts are used, unpaired, and its protocol is not known.")
    cases = {
        (printable(robot), printable(task)): Trials([n < wins for n in range(total)], [None] * total, range(total))
        for robot, task, total, wins in counts
    }
    return Entry(str(path.with_suffix("")), "counts", path, cases)


def _counts(case: Case) -> tuple[str, str, int, int]:
    return case.embodiment, case.task, len(case.rollouts), sum(each.succeeded for each in case.rollouts)


def _check_size(path: Path, cases: Sequence[tuple[str, str, int]]) -> None:
    if sum(each[2] for each in cases) > MAX_TRIALS:
        raise LbmError(f"{path}: episodes: more than the limit of {MAX_TRIALS} in all. Evaluate one task at a time.")
    if len({each[:2] for each in cases}) < len(cases):
        raise LbmError(f"{path}: task: one robot has the same task twice. Run `lbm eval` again.")


def _logged(source: Path, log: Log) -> Entry:
    _check_size(source, [_counts(case)[:3] for case in log.cases])
    folder = source if source.is_dir() else source.parent
    cases = {}
    uses = collections.Counter((case.stand_in or case.embodiment, case.task) for case in log.cases)
    for case in log.cases:
        body = case.stand_in or case.embodiment
        rollouts = sorted(case.rollouts, key=lambda each: each.episode)
        videos = [
            Video(folder / each.video, each.succeeded, f"episode {each.episode}: {' / '.join(each.prompts)}")
            for each in rollouts
            if each.video
        ]
        robot = body if uses[body, case.task] == 1 else case.embodiment  # One body may be driven in two ways.
        cases[printable(robot), printable(case.task)] = Trials(
            [each.succeeded for each in rollouts],
            [(log.protocol.seed, body, each.episode) for each in rollouts],
            [each.episode for each in rollouts],
            case.stage_counts,
            collections.Counter(each.failure or "unknown" for each in rollouts if not each.succeeded),
            videos,
        )
    return Entry(log.policy, "log", source, cases, log)
