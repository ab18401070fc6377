"""Workers as Slurm jobs. Each runs `lbm sweep` through the Slurm launcher, which restarts and requeues it."""

import shlex
import sys
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError

from lbm_jax.errors import LbmError
from lbm_jax.io import builtin, storage
from lbm_jax.io.schema import Key
from lbm_jax.sweep.plan import Plan
from lbm_jax.sweep.schedule import MOST_STARTS

LOGS_FOLDER = "slurm"

_DEFAULTS = {"job_name": "lbm-sweep", "requeue": True, "signal": "TERM@120"}


class _Executor(submitit.SlurmExecutor):
    def submit_command(self, command: str) -> str:
        """Submits a shell command as a job. `submit` would have the job unpickle a function from the shared folder."""
        return self._submit_command(command).job_id


def executor(plan: Plan) -> _Executor:
    """Returns a submitit executor with the sweep's `slurm` options."""
    try:
        found = _Executor(plan.request.workdir / LOGS_FOLDER)
    except RuntimeError:
        raise LbmError(
            "--slurm: there is no srun on the PATH. Run this on the cluster, or leave the flag out."
        ) from None
    options = _DEFAULTS | {key.replace("-", "_"): value for key, value in plan.spec.slurm.items()}
    found.update_parameters(
        time=None,  # The partition's own limit, in place of five minutes.
        wckey=None,
        use_srun=False,
        stderr_to_stdout=True,
        setup=[
            f"export LBM_COMMAND=sweep PATH={shlex.quote(str(Path(sys.executable).parent))}:$PATH",
            f"export RESTARTS=${{RESTARTS:-{max(MOST_STARTS, len(plan.trials))}}}",  # A failed trial may need one.
        ],
        additional_parameters={key: value for key, value in options.items() if value is not False},
    )
    return found


def submit(plan: Plan, slurm: _Executor, count: int) -> list[str]:
    """Submits `count` jobs and returns their ids. They start in this working directory, with this environment."""
    request = plan.request
    slurm.folder.mkdir(exist_ok=True)
    words = [builtin.reference("sweep", plan.path), f"--workdir={request.workdir.absolute()}", *request.access.flags()]
    words += [f"--config.{key}={value}" for key, value in request.overrides.items()]
    words += [f"--run-root={storage.absolute(request.run_root)}"] if request.run_root else []
    try:
        return [
            slurm.submit_command(shlex.join(["exec", "bash", str(builtin.SLURM_LAUNCHER), *words]))
            for _ in range(count)
        ]
    except FailedJobError as error:
        raise LbmError(
            f"{Key(plan.path) / 'slurm'}: {' '.join(str(error).split())[:300]}. Change the options."
        ) from None
