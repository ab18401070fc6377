"""Workers on this machine, each a process with its own cores and its own GPU."""

import contextlib
import multiprocessing
import multiprocessing.connection
import signal
import sys
from multiprocessing.process import BaseProcess

import jax

from lbm_jax.errors import JobError, LbmError, Preempted, explain
from lbm_jax.parallel import follow_parent, keep_to_cores
from lbm_jax.progress import hide_bars, notice
from lbm_jax.sweep.plan import Plan, Request, make_plan
from lbm_jax.sweep.schedule import Schedule
from lbm_jax.sweep.worker import MOST_STARTS, work


def work_in_parallel(plan: Plan, count: int) -> None:
    """A worker that crashes is replaced, for as long as trials keep ending."""
    schedule, workers = Schedule(plan), dict[int, BaseProcess]()

    def start(number: int) -> None:
        workers[number] = multiprocessing.get_context("spawn").Process(target=_work, args=(plan.request, number, count))
        workers[number].start()

    def stop(*_: object) -> None:
        raise Preempted("Stopped by SIGTERM. Run the same command again to go on.")

    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, stop) or signal.SIG_DFL)
        stack.callback(_stop, workers)
        for number in range(count):
            start(number)
        crashes, ended = 0, 0
        while workers:
            multiprocessing.connection.wait([each.sentinel for each in workers.values()])
            for number in [number for number, each in workers.items() if each.exitcode is not None]:
                if not (status := workers.pop(number).exitcode):
                    continue
                if status == 2:
                    raise LbmError(f"Worker {number} has stopped for the reason above.")
                if status in (Preempted.status, -signal.SIGTERM):
                    stop()
                now = sum(each.state != "running" for study in schedule.studies() for each in study.trials())
                crashes, ended = crashes + 1 if now == ended else 1, now
                if crashes > MOST_STARTS * count:
                    raise JobError(
                        f"Workers crashed {crashes} times, and no trial ended. Try again with fewer --workers."
                    )
                notice(f"Worker {number} ended with status {status}. Starting another.")
                start(number)


def _stop(workers: dict[int, BaseProcess]) -> None:
    """SIGTERM lets each one save its step."""
    for worker in workers.values():
        worker.terminate()
    for worker in workers.values():
        worker.join()


def _work(request: Request, number: int, count: int) -> None:
    keep_to_cores(number, count)
    follow_parent()
    hide_bars()
    jax.config.update("jax_cuda_visible_devices", str(number))
    try:
        work(make_plan(request))
    except Exception as error:
        if not (explained := explain(error)):
            raise
        print(f"lbm: worker {number}: {explained[1]}", file=sys.stderr)
        sys.exit(explained[0])
