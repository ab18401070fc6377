"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

_LOG_SECONDS = 30
_quiet = _hidden_bars = False


def be_quiet() -> None:
    """Silences notices and progress bars, for all but one of a job's processes, which would each say the same."""
    global _quiet
    _quiet = True


def hide_bars() -> None:
    """Hides progress bars, for processes that share a terminal and would draw over each other."""
    global _hidden_bars
    _hidden_bars = True


def notice(text: str) -> None:
    """Prints a message on standard error, unless `be_quiet` was called."""
    if not _quiet:
        print(text, file=sys.stderr)


@contextlib.contextmanager
def progress_bar(label: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Shows a progress bar during the block, and yields `update(done, note=None)`."""
    console = Console(stderr=True, markup=False, highlight=False, quiet=_quiet or _hidden_bars)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.fields[note]}", markup=False),
    )
    with progress.Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total, completed=done, note="")
        logged = time.monotonic()

        def update(done: int, note: str | None = None) -> None:
            nonlocal logged
            note = bar.tasks[0].fields["note"] if note is None else note
            bar.update(task, completed=done, note=note)
            if not console.is_terminal and time.monotonic() > logged + _LOG_SECONDS:
                console.print(f"{label} {done}/{total} {note}")
                logged = time.monotonic()

        yield update
