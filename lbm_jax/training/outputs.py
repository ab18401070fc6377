"""All that a run writes while it trains. The slow parts go on in one thread, in order."""

import concurrent.futures
import contextlib
import shutil
import time
from collections.abc import Callable, Iterator, Mapping

import jax

from lbm_jax.errors import Diverged
from lbm_jax.io import atomic
from lbm_jax.model.params import Weights
from lbm_jax.policy.bundle import Bundle, save_bundle
from lbm_jax.policy.loading import BEST_FILE, KEPT_FOLDER, Best, kept_steps
from lbm_jax.policy.manifest import MANIFEST_FILE, POLICY_FOLDER
from lbm_jax.progress import notice
from lbm_jax.runtime import distributed
from lbm_jax.runtime.compilation_cache import SharedCode
from lbm_jax.training import sharding, validation
from lbm_jax.training.checkpoints import Checkpoints
from lbm_jax.training.config import TrainConfig
from lbm_jax.training.logs import (
    METRICS_FILE,
    SKIPPED_FILE,
    TENSORBOARD_FOLDER,
    Log,
    append_line,
    drop_lines_after,
    line_log,
    tensorboard_log,
    wandb_log,
)
from lbm_jax.training.preparation import Prepared
from lbm_jax.training.run_folder import RunFolder
from lbm_jax.training.run_record import RunRecord
from lbm_jax.training.step import TrainState

_LOGS = METRICS_FILE, SKIPPED_FILE, TENSORBOARD_FOLDER
_UPLOAD_SECONDS = 30  # Between copies of the logs to a bucket.


class Outputs:
    """Writes a run's logs, checkpoints and policies. Every process must make every call."""

    def __init__(
        self,
        run: RunFolder,
        record: RunRecord,
        prepared: Prepared,
        checkpoints: Checkpoints,
        compiled: SharedCode,
        logs: list[Log],
        start: int,
    ) -> None:
        self._run = run
        self._record = record
        self._prepared = prepared
        self._checkpoints = checkpoints
        self._logs = logs
        self._warnings = validation.Warnings(record, prepared.mixture.sources, start)
        self._best: Best | None = None
        self._compiled = compiled
        self._has_logged = False
        self._saved = start
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        self._pending: list[concurrent.futures.Future[None]] = []
        self._uploaded = time.monotonic()

    def log(self, step: int, values: Mapping[str, float]) -> None:
        """Writes a step's metrics to every log, and warns of slow data loading or overfitting."""
        for log in self._logs:
            log(step, values)
        if distributed.is_process_0():
            if not self._has_logged or validation.LOSS in values:  # The first step and validation compile.
                self._later(self._compiled.push)
            self._has_logged |= "data_wait" in values
            self._warnings.check_waiting(step, values)
            if validation.LOSS in values:
                self._warnings.check_overfitting(validation.read_validations(self._run.local / METRICS_FILE))
        if self._run.bucket and not self._pending and time.monotonic() > self._uploaded + _UPLOAD_SECONDS:
            self._uploaded = time.monotonic()
            self._later(self.push_logs)

    def log_skipped(self, line: str) -> None:
        """Appends a line to the run's list of skipped steps."""
        if distributed.is_process_0():
            append_line(self._run.local / SKIPPED_FILE, line)

    def save(self, step: int, state: TrainState, policy: Weights) -> None:
        """Saves a checkpoint and the `policy` weights in the background.

        It first waits for the previous save, so a crash loses at most two intervals.
        """
        self.wait()
        self._checkpoints.begin(step, state)
        self._later(self.push_logs)  # A checkpoint must never be ahead of the logs.
        self._later(lambda: self._checkpoints.finish(step))
        self.save_policy(step, policy)
        if distributed.is_process_0():
            self._later(self._prune_policies)

    def save_policy(self, step: int, weights: Weights) -> None:
        """Gathers the weights, and writes them in the background as the run's policy and the step's kept policy."""
        self._saved = step
        manifest = self._prepared.manifest.model_copy(update={"step": step})
        whole = sharding.to_host(weights, everywhere=False)
        if distributed.is_process_0():
            bundle = Bundle(manifest, self._prepared.codec, whole, self._prepared.text_folder)
            self._later(lambda: save_bundle(self._run.local / POLICY_FOLDER, bundle))
            self._later(lambda: self._run.push(POLICY_FOLDER))
            if step:
                self._later(lambda: self._keep_policy(step, bundle))

    def report_best(self) -> None:
        """Names the best step at the end of a run, unless it is the last."""
        if (best := self._best) and best.step != self._saved == self._record.steps:
            notice(f"Step {best.step} had the lowest {best.measure}. To use it, pass `--step best`.")

    def push_logs(self) -> None:
        """Uploads the logs, if the run is in a bucket."""
        if distributed.is_process_0():
            self._run.push(*_LOGS)

    def check(self) -> None:
        """Raises what has failed in the background."""
        while self._pending and self._pending[0].done():
            self._pending.pop(0).result()

    def wait(self) -> None:
        """Waits for all background work, and raises what has failed in it."""
        while self._pending:
            self._pending.pop(0).result()

    def _keep_policy(self, step: int, bundle: Bundle) -> None:
        """Writes the step's own policy folder, and notes which is now the best."""
        run = self._run
        kept = kept_steps(run.place)
        if step not in kept:  # A resume that allows changes must not replace the policy from before them.
            name = f"{KEPT_FOLDER}/{step}"
            save_bundle(run.local / name, bundle)
            run.push(name, only=lambda path: path.name != MANIFEST_FILE)
            run.push(f"{name}/{MANIFEST_FILE}")
            if run.bucket:
                shutil.rmtree(run.local / name)
        # The metrics are the only state, so a resume, which drops their lost lines, finds the same best.
        validations = validation.read_validations(run.local / METRICS_FILE)
        self._best = validation.find_best(validations, self._record, {*kept, step})
        if self._best:
            atomic.write_json(run.local / KEPT_FOLDER / BEST_FILE, self._best.model_dump(mode="json"))
            run.push(f"{KEPT_FOLDER}/{BEST_FILE}")

    def _prune_policies(self) -> None:
        self._run.remove_policies(but=[*self._run.saved_steps(), *([self._best.step] if self._best else [])])

    def _later(self, work: Callable[[], None]) -> None:
        before = self._pending[-1:]

        def run() -> None:
            for earlier in before:  # Nothing may follow a failure, least of all the removal of older checkpoints.
                earlier.result()
            work()

        self._pending.append(self._thread.submit(run))


@contextlib.contextmanager
def open_outputs(
    run: RunFolder, record: RunRecord, prepared: Prepared, checkpoints: Checkpoints, compiled: SharedCode, start: int
) -> Iterator[Outputs]:
    """Opens the logs at the step `start` and yields the run's `Outputs`. On exit, it waits for their writes."""
    logs: list[Log] = []
    outputs = Outputs(run, record, prepared, checkpoints, compiled, logs, start)
    try:
        with contextlib.ExitStack() as stack:
            if distributed.is_process_0():
                for name in (METRICS_FILE, SKIPPED_FILE):
                    run.pull(name)
                    drop_lines_after(run.local / name, start)
                logs.append(line_log(run.local / METRICS_FILE))
                logs.append(stack.enter_context(tensorboard_log(run.local, start)))
                if record.wandb:
                    config = record.model_dump(mode="json", include=set(TrainConfig.model_fields))
                    remote = wandb_log(record.wandb, record.id, run.place.name, config, run.local)
                    logs.append(stack.enter_context(remote))
            yield outputs
    except BaseException as error:
        with contextlib.suppress(Exception):  # The first error is the one to report.
            # After any other error, the save may be waiting for a process that is dead.
            if jax.process_count() == 1 or isinstance(error, Diverged):
                outputs.wait()
            outputs.push_logs()
        raise
    outputs.wait()
    outputs.push_logs()
    outputs.report_best()
