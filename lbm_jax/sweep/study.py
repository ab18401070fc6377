"""Trials in Optuna's journal, which any number of workers share through one folder.

A worker holds a lock on its trial's folder, which ends with its process. So a trial that is running and not locked was
interrupted, and the next worker takes it up.
"""

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import filelock
import optuna
import pydantic
from optuna.storages import journal
from optuna.trial import FrozenTrial, TrialState

from lbm_jax.errors import LbmError
from lbm_jax.io.schema import Schema
from lbm_jax.sweep.space import OPTIMUM, SUGGESTED, Candidate

JOURNAL_FILE = "study.journal"
TRIALS_FOLDER = "trials"

State = Literal["running", "complete", "pruned", "failed"]
_STATES: dict[TrialState, State] = {
    TrialState.RUNNING: "running",
    TrialState.COMPLETE: "complete",
    TrialState.PRUNED: "pruned",
    TrialState.FAIL: "failed",
}


class Run(Schema):
    """Holds the result of one seed of a trial."""

    seed: int
    score: float
    shares: dict[str, float]  # Of the samples that it really drew, by source.
    seconds: dict[str, float]  # Of `all` of it and of its `evaluation`, in the process that finished it.


class Trial(Schema):
    """Holds a trial's state, as stored in its Optuna attributes. A retry has the number of the one that failed."""

    number: int
    state: State = "running"
    candidate: Candidate | None = None
    runs: tuple[Run, ...] = ()
    checks: tuple[float, ...] = ()  # Scores at the intermediate checks.
    error: str = ""
    redrawn: pydantic.NonNegativeInt = 0  # How often a retry has given it another candidate.
    progress: str = ""  # How far it was at its last start.
    starts: pydantic.NonNegativeInt = 0  # Consecutive starts that made no progress and did not end cleanly.

    @property
    def score(self) -> float:
        """Returns the mean score over the seeds."""
        return sum(run.score for run in self.runs) / len(self.runs)


def scored(trials: list[Trial]) -> list[tuple[Candidate, float]]:
    """Returns the candidate and score of each complete trial."""
    return [(each.candidate, each.score) for each in trials if each.state == "complete" and each.candidate]


class Journal:
    """Opens the workdir's Optuna journal, with the lock that workers share."""

    def __init__(self, workdir: Path) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.folder = workdir / TRIALS_FOLDER
        self.path = workdir / JOURNAL_FILE
        self.lock = filelock.FileLock(workdir / ".lock")  # Hold it from reading the trials to adding one.
        backend = journal.JournalFileBackend(str(self.path), _AppendLock(self.path, self.lock))
        try:
            self.storage = optuna.storages.JournalStorage(backend)
        except (ValueError, KeyError, TypeError):
            raise LbmError(f"{self.path} is damaged. Restore it, or name a new --workdir.") from None


class Study:
    """Wraps one stage's Optuna study. `sign` is 1 to maximise the score, and -1 to minimise it."""

    def __init__(self, store: Journal, name: str, sign: int) -> None:
        self._store = store
        self._name = name
        with store.lock:
            if name not in optuna.get_all_study_names(store.storage):
                optuna.create_study(
                    storage=store.storage, study_name=name, direction="maximize" if sign > 0 else "minimize"
                )
        self.optuna = optuna.load_study(
            storage=store.storage, study_name=name, sampler=optuna.samplers.RandomSampler(0)
        )

    def trials(self) -> list[Trial]:
        """Returns the latest attempt at each trial."""
        return list(map(_read, self._latest().values()))

    def folder_name(self, number: int) -> str:
        """Returns the name of a trial's folder."""
        return f"{self._name}-{number}"

    def add(self, number: int, candidate: Candidate | None) -> None:
        """Adds a running trial. Its candidate is None if that is yet to be chosen."""
        self._add(Trial(number=number, candidate=candidate))

    def retry_failed(self) -> None:
        """Adds a new attempt at each failed trial."""
        with self._store.lock:
            for frozen in self._latest().values():
                if frozen.state == TrialState.FAIL:
                    trial = _read(frozen)
                    if trial.candidate and trial.candidate.label not in (OPTIMUM, SUGGESTED):
                        self._add(trial.model_copy(update={"error": "", "starts": 0}))
                    else:  # It was chosen from results that may have been missing for the same reason.
                        self._add(Trial(number=trial.number, redrawn=trial.redrawn + bool(trial.candidate)))

    @contextlib.contextmanager
    def taking(self, number: int) -> Iterator["Taken | None"]:
        """Locks a trial and yields it, or yields None if another worker has it or has just finished it."""
        folder = self._store.folder / self.folder_name(number)
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
            except filelock.Timeout:
                yield None
                return
            frozen = self._latest()[number]
            storage = self._store.storage
            identifier = storage.get_trial_id_from_study_id_trial_number(
                storage.get_study_id_from_name(self._name), frozen.number
            )
            yield Taken(optuna.Trial(self.optuna, identifier)) if frozen.state == TrialState.RUNNING else None

    def _add(self, trial: Trial) -> None:
        self.optuna.add_trial(optuna.create_trial(state=TrialState.RUNNING, user_attrs=_attributes(trial)))

    def _latest(self) -> dict[int, FrozenTrial]:
        return {each.user_attrs["trial"]["number"]: each for each in self.optuna.get_trials(deepcopy=False)}


class Taken:
    """Updates a trial that this worker has locked."""

    def __init__(self, trial: optuna.Trial) -> None:
        self.optuna = trial
        self.trial = Trial.model_validate(trial.user_attrs["trial"])

    def note(self, **changes: Any) -> None:
        """Changes fields of the trial, and saves them in the journal."""
        self.trial = self.trial.model_copy(update=changes)
        self.optuna.set_user_attr("trial", _attributes(self.trial)["trial"])

    def is_hopeless(self) -> bool:
        """Tells whether the pruner would stop the trial, at a check of its first seed. The baseline is never pruned."""
        if not self.trial.checks or self.trial.runs:
            return False
        with warnings.catch_warnings(action="ignore"):  # After a restart, it has the value already.
            self.optuna.report(self.trial.checks[-1], len(self.trial.checks))
        return self.trial.number > 0 and self.optuna.should_prune()

    def finish(self, state: State) -> None:
        """Ends the trial in `state`, with its score if it is complete."""
        code = next(each for each in _STATES if _STATES[each] == state)
        self.optuna.study.tell(self.optuna, self.trial.score if state == "complete" else None, code)


class _AppendLock(journal._file.BaseJournalFileLock):
    """Locks the journal for appending, and drops any unfinished last line.

    Optuna's own lock outlives a killed worker by 30 s, and would append to a line that a full disk has cut short.
    """

    def __init__(self, path: Path, lock: filelock.BaseFileLock) -> None:
        self._path = path
        self._lock = lock

    def acquire(self) -> bool:
        self._lock.acquire()
        with self._path.open("rb+") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - 1))
            if file.read() not in (b"", b"\n"):
                file.truncate(self._path.read_bytes().rfind(b"\n") + 1)
        return True

    def release(self) -> None:
        self._lock.release()


def _attributes(trial: Trial) -> dict[str, Any]:
    """Packs a trial into one Optuna attribute, so that a change is one line of the journal."""
    return {"trial": trial.model_dump(mode="json", exclude={"state"})}


def _read(frozen: FrozenTrial) -> Trial:
    return Trial.model_validate(frozen.user_attrs["trial"] | {"state": _STATES[frozen.state]})
