"""Rounds of practice: learn a value from the rollouts, train on their best frames, and play the old and new policies.

Each step leaves its result in the folder and is skipped if that is there, so the same command resumes.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from lbm_jax.data.datasets.provenance import SUCCESS_KEY
from lbm_jax.data.sources.access import Access
from lbm_jax.errors import LbmError
from lbm_jax.evaluation.cases import Setting
from lbm_jax.evaluation.closed_loop import Effort, choose_settings
from lbm_jax.evaluation.log import Case, Protocol
from lbm_jax.io import atomic, builtin, storage
from lbm_jax.io.schema import load_json, read_json
from lbm_jax.io.storage import location
from lbm_jax.policy import loading
from lbm_jax.policy.bundle import Bundle, load_bundle, save_bundle
from lbm_jax.policy.manifest import POLICY_FOLDER, Code
from lbm_jax.policy.policy import Parts, Policy
from lbm_jax.practice.experience import Experience, Outcomes, write_embodiments, write_yaml
from lbm_jax.practice.features import FrameEncoder
from lbm_jax.practice.record import RECORD_FILE, Rate, Record, Request, Round
from lbm_jax.practice.retraining import Retrainer
from lbm_jax.practice.rollouts import read_outcomes, record_rollouts
from lbm_jax.practice.value import judge
from lbm_jax.progress import notice
from lbm_jax.training.run_folder import RunFolder
from lbm_jax.training.run_record import CONFIG_FILE, MAY_CHANGE, RunRecord

MAX_ROUNDS = 999
EXPERIENCE_FILE = "experience/all.yaml"  # In a round's folder.

_FIRST_SEED = 10**9  # An evaluation with a smaller --seed shares no start with any practice.
_REMEMBERED_ROUNDS = 3  # Older rollouts come from worse policies, and each round would cost more than the last.
_VALUE_FILE = "value.json"


def improve(
    run: str, workdir: Path, request: Request, rounds: int, effort: Effort, access: Access, code: Code = ()
) -> Record:
    """Practises until `workdir` has so many rounds, and leaves the best policy in it."""
    run_record = _read_run(run)
    record = _resumed(workdir, Record(run=loading.address(run), run_id=run_record.id, request=request))
    start = round_folder(workdir, 0) / POLICY_FOLDER
    base = load_bundle(start if start.exists() else loading.at_step(run, request.step), code)
    practice = Practice(workdir, record, run_record, base, effort, access, code)
    with practice.started():
        for number in range(len(practice.record.rounds), (1 if request.recordings else rounds) + 1):
            practice.finish(practice.run_round(number))
    return practice.record


def round_folder(workdir: Path, number: int) -> Path:
    """Returns the folder with a round's experience, training run, policy and rollouts."""
    return workdir / f"round_{number}"


class Practice:
    """Runs the rounds in one folder. Whatever the user may have got wrong is checked before it writes anything."""

    def __init__(
        self, workdir: Path, record: Record, run: RunRecord, base: Bundle, effort: Effort, access: Access, code: Code
    ) -> None:
        request = record.request
        self._workdir = workdir
        self._base = base
        self._effort = effort
        self._code = code
        self._parts = Parts()
        self._robot = loading.load_robot(request.robot, request.embodiment) if request.robot else None
        self._recordings = _open_recordings(request, base, access)
        digests = {name: each.source.digest() for name, each in self._recordings.items()}
        self.record = record.model_copy(update={"recordings": digests})
        if not self._recordings:
            self._settings(0)
        own = {name: each for name, each in access.datasets.items() if f"recorded_{name}" not in self._recordings}
        access = dataclasses.replace(access, datasets=own)
        self._retrainer = Retrainer(run, base, access, request.demonstrations, request.config, code)
        self._encoder = FrameEncoder(base, workdir / "features")

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        """Locks the folder, and gives it a record and a copy of the starting policy."""
        with RunFolder(self._workdir).locked():
            stored = _resumed(self._workdir, self.record)
            if stored.recordings != self.record.recordings:
                raise LbmError(f"--recordings: they have changed since {self._workdir} began. Name a new --workdir.")
            self._save(stored)
            yield

    def run_round(self, number: int) -> Round:
        """Does what is left of a round, and returns its result."""
        explains = None
        if number:
            sources, explains = self._judge_experience(number)
            self._train(number, sources)
        if self._recordings:
            rate = _success_rate([each.outcomes for each in self._recordings.values()])
            return Round(number=number, kept=rate, value_explains=explains)
        kept = self._play(number, self.record.best_round, "earlier")
        return Round.of(number, kept, self._play(number, number, "new") if number else [], explains)

    def finish(self, result: Round) -> None:
        """Adds a round to the record, and puts its policy in place if it is better."""
        self._save(self.record.model_copy(update={"rounds": (*self.record.rounds, result)}))
        if result.new:
            choice = "new" if result.is_better else "earlier"
            notice(f"Round {result.number}: {result.new} against {result.kept}. The {choice} policy is kept.")

    def select_frames(self, experience: Sequence[Experience], folder: Path, seed: int) -> tuple[list[Path], float]:
        """Learns a value, and writes sources of the best frames. Returns them, and how much the value explains."""
        outcomes = [each.outcomes for each in experience]
        if (rate := _success_rate(outcomes)).episodes < 2 or not rate.successes:
            raise LbmError(
                f"{rate.successes} of {rate.episodes} rollouts succeeded. A value needs two, and one success. "
                "Start in a new --workdir with more episodes, or train on more demonstrations first."
            )
        if rate.successes == rate.episodes:
            notice("Warning: every rollout is marked as a success, so practice can only make the policy quicker.")
        features = np.concatenate([self._encoder.features(each.source, each.outcomes.frames) for each in experience])
        notice(f"Learning a value from {len(features):,} frames.")
        judgement = judge(features, outcomes, [each.source.rate_hz for each in experience], seed)
        edges = np.cumsum([len(each.frames) for each in outcomes])[:-1]
        parts = zip(experience, np.split(judgement.values, edges), np.split(judgement.advantages, edges), strict=True)
        return [
            each.write_judged(folder, values, advantages) for each, values, advantages in parts
        ], judgement.explained

    def _save(self, record: Record) -> None:
        self.record = record
        atomic.write_json(self._workdir / RECORD_FILE, record.model_dump(mode="json"))
        if not self._policy(0).exists():
            with atomic.creating_folder(self._policy(0)) as folder:
                save_bundle(folder, self._base)
        save_bundle(self._workdir / POLICY_FOLDER, load_bundle(self._policy(record.best_round), self._code))

    def _policy(self, number: int) -> Path:
        return round_folder(self._workdir, number) / POLICY_FOLDER

    def _runnable(self, bundle: Bundle) -> Policy:
        policy = Policy(bundle, parts=self._parts)
        return policy.with_robot(self._robot, self.record.request.robot) if self._robot else policy

    def _protocol(self, number: int) -> Protocol:
        request = self.record.request
        seed = _FIRST_SEED + request.seed * (MAX_ROUNDS + 1) + number
        return Protocol(seed=seed, execute_steps=request.execute_steps, disturb=request.disturb)

    def _settings(self, number: int) -> list[Setting]:
        request = self.record.request
        choices = self._robot, request.robot, request.embodiment, request.task
        return choose_settings(self.record.run, self._runnable(self._base), self._protocol(number), *choices)

    def _play(self, number: int, policy_round: int, side: str) -> list[Case]:
        """Plays a policy from the round's starts. These rollouts both test it and are the next round's experience."""
        policy = self._runnable(load_bundle(self._policy(policy_round), self._code))
        folder = round_folder(self._workdir, number) / "rollouts"
        return [
            record_rollouts(policy, setting, self._protocol(number), self._effort, folder / f"{side}_{place}")
            for place, setting in enumerate(self._settings(number))
        ]

    def _experience(self, number: int) -> list[Experience]:
        if self._recordings:
            return list(self._recordings.values())
        found = []
        for earlier in range(max(0, number - _REMEMBERED_ROUNDS), number):
            for dataset in sorted(round_folder(self._workdir, earlier).glob("rollouts/[!.]*")):
                robot = self._base.manifest.layout.embodiment(read_outcomes(dataset).embodiment)
                found.append(Experience.of_rollouts(f"round_{earlier}_{dataset.name}", dataset, robot))
        return found

    def _judge_experience(self, number: int) -> tuple[list[Path], float]:
        """Returns the round's sources of experience, and how much of the outcomes its value explains."""
        mixture = round_folder(self._workdir, number) / EXPERIENCE_FILE
        if not mixture.parent.exists():
            with atomic.creating_folder(mixture.parent) as folder:
                sources, explains = self.select_frames(self._experience(number), folder, number)
                write_yaml(folder / mixture.name, {"sources": [{"source": f"./{each.name}"} for each in sources]})
                atomic.write_json(folder / _VALUE_FILE, {"explains": explains})
        write_embodiments(mixture.parent, self._retrainer.embodiments)
        sources = sorted(set(mixture.parent.glob("*.yaml")) - {mixture})
        return sources, read_json(mixture.with_name(_VALUE_FILE))["explains"]

    def _train(self, number: int, sources: Sequence[Path]) -> None:
        if self._policy(number).exists():
            return
        run = round_folder(self._workdir, number) / "training"
        seed = self._protocol(number).seed - _FIRST_SEED
        candidate = self._retrainer.train(self._policy(self.record.leading_round), sources, run, seed)
        with atomic.creating_folder(self._policy(number)) as folder:
            save_bundle(folder, candidate)


def _success_rate(outcomes: Sequence[Outcomes]) -> Rate:
    episodes = sum(len(np.unique(each.episodes)) for each in outcomes)
    return Rate.counted(sum(int(each.succeeded.sum()) for each in outcomes), episodes)


def _read_run(run: str) -> RunRecord:
    if run.startswith("hf://") or not storage.has_file(location(run), CONFIG_FILE):
        raise LbmError(
            f"{run} is no training run, and practice needs a run's recipe and demonstrations. Name the --workdir of "
            "`lbm train` or `lbm finetune`. To practise longer, repeat that command with more --rounds."
        )
    return load_json(location(run) / CONFIG_FILE, RunRecord)


def _resumed(workdir: Path, asked: Record) -> Record:
    """Returns the folder's record, which must be of the same request, or else `asked`."""
    if not (workdir / RECORD_FILE).exists():
        if workdir.is_file() or any(workdir.glob("[!.]*")):
            raise LbmError(f"--workdir: {workdir} already holds other files. Name a new folder.")
        return asked
    stored = load_json(workdir / RECORD_FILE, Record)
    if stored.run_id != asked.run_id:
        raise LbmError(f"--workdir: {workdir} practises another run, {stored.run}. Name that one, or a new folder.")
    for (key, value), (_, now) in zip(_fixed(stored.request), _fixed(asked.request), strict=True):
        if value != now:
            flag = f"--{key.replace('_', '-')}"
            raise LbmError(f"{flag}: {workdir} began with {value or 'none'}. Repeat that, or name a new --workdir.")
    return stored.model_copy(update={"request": asked.request})


def _fixed(request: Request) -> Request:
    """Returns the request without the config keys that only say where and on what machine the training runs."""
    config = {key: value for key, value in request.config.items() if key not in MAY_CHANGE - {"steps"}}
    return request.model_copy(update={"config": config})


def _open_recordings(request: Request, base: Bundle, access: Access) -> dict[str, Experience]:
    found: dict[str, Experience] = {}
    for name in request.recordings:
        path = builtin.find("source", name)
        experience = Experience.of_recordings(path, access, request.success or SUCCESS_KEY)
        robot = experience.source.embodiment
        base.manifest.check_drives(robot.name, f"--recordings: {path}: the policy")
        if not robot.is_same(base.manifest.layout.embodiment(robot.name)):
            raise LbmError(f"--recordings: {path}: embodiment: it is not the policy's '{robot.name}'. Make them agree.")
        if found.setdefault(experience.name, experience) is not experience:
            raise LbmError(f"--recordings: two files are named {path.name}. Rename one.")
    return found
