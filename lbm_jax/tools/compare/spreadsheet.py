"""Reads a table of trials, in any of the ways that spreadsheets save one."""

import collections
import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from lbm_jax.errors import LbmError
from lbm_jax.tools.compare.trials import MAX_TRIALS, CaseKey, Entry, Spellings, Trials, printable

MAX_BYTES = 8 * 2**20
MAX_NAME = 80
MAX_STAGES = 30

_HEADER_ROWS = 20  # A title may come first.
_STARTS = "start", "seed", "scene"
_COLUMNS = {name: name for name in ("policy", "success", "task", "robot", "stage", *_STARTS)} | {"embodiment": "robot"}
# Spreadsheets save TRUE and FALSE in the language of their menus.
_YES = "true", "yes", "y", "success", "pass", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar"
_NO = "false", "no", "n", "failure", "fail", "falsch", "faux", "falso", "onwaar"
_OUTCOMES = dict.fromkeys((*_YES, "1"), True) | dict.fromkeys((*_NO, "0"), False)


class _Row(NamedTuple):
    line: int
    succeeded: bool
    start: tuple[str, ...] | None
    stage: str


def read_spreadsheet(path: Path, spellings: Spellings | None = None) -> list[Entry]:
    """Reads each policy's trials. `spellings` has those of the inputs before this one."""
    spellings = spellings or Spellings()
    policies: dict[str, dict[CaseKey, list[_Row]]] = {}
    for count, (line, cells) in enumerate(_records(path)):
        where = f"{path}, line {line}"
        if count == MAX_TRIALS:
            raise LbmError(f"{where}: more than the limit of {MAX_TRIALS} trials. Split the file by task.")
        if not cells["policy"]:
            raise LbmError(f"{where}: policy: the cell is empty. Name the policy in every row.")
        if (succeeded := _OUTCOMES.get(_plain(cells["success"]).lower())) is None:
            problem = f"'{cells['success']}' is not an outcome" if cells["success"] else "the cell is empty"
            raise LbmError(f"{where}: success: {problem}. Write 1 or 0, yes or no, or TRUE or FALSE.")
        cells = {name: spellings.first(name, cell) for name, cell in cells.items() if name != "success"}
        start = tuple(_plain(cells.get(name, "")) for name in _STARTS)
        row = _Row(line, succeeded, tuple(filter(None, start)) or None, _plain(cells.get("stage", "")))
        case = cells.get("robot", ""), cells.get("task", "")
        policies.setdefault(cells["policy"], {}).setdefault(case, []).append(row)
    if not policies:
        raise LbmError(f"{path} has no trials. Add a row for each, under the header.")
    stages: dict[CaseKey, dict[str, int]] = collections.defaultdict(dict)
    for case, rows in itertools.chain.from_iterable(cases.items() for cases in policies.values()):
        stages[case] |= {row.stage: row.line for row in rows if row.stage}
    return [
        Entry(name, "csv", path, {case: _trials(path, rows, stages[case]) for case, rows in cases.items()})
        for name, cases in policies.items()
    ]


def _trials(path: Path, rows: Sequence[_Row], stages: dict[str, int]) -> Trials:
    """Builds one case's trials. `stages` has every policy's values in that column, each with a line that holds it."""
    reached: dict[str, int]
    if all(re.fullmatch("[0-9]+", stage) for stage in stages):
        last = max(stages, key=int, default="0")
        if int(last) > MAX_STAGES:
            raise LbmError(f"{path}, line {stages[last]}: stage: give how many were reached, from 0 to {MAX_STAGES}.")
        counts = [int(row.stage or (last if row.succeeded else 0)) for row in rows]
        reached = {f"stage {n}": sum(count >= n for count in counts) for n in range(1, int(last) + 1)}
    elif len(stages) > MAX_STAGES:
        line = list(stages.values())[MAX_STAGES]
        raise LbmError(f"{path}, line {line}: stage: more than {MAX_STAGES} names. Put remarks in another column.")
    else:  # Names have no order, so they tell only where a trial ended.
        reached = {f"ended at {stage}": sum(row.stage == stage for row in rows) for stage in stages}
    return Trials([row.succeeded for row in rows], [row.start for row in rows], [row.line for row in rows], reached)


def _plain(cell: str) -> str:
    """Returns a cell without the decimal zeros that a number format adds."""
    return match[1] if (match := re.fullmatch(r"([0-9]+)[.,]0{1,2}", cell)) else cell


def _records(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields the line and the known columns' cells of each row under the header."""
    text = _text(path)
    line, header, rows = _find_header(path, text)
    columns: dict[str, int] = {}
    for index, cell in enumerate(header):
        if (name := _COLUMNS.get(cell)) and columns.setdefault(name, index) != index:
            raise LbmError(f"{path}, line {line}: {cell}: two columns give the {name}. Rename one.")
    for line, row in rows:
        if "".join(row[len(header) :]).strip():
            raise LbmError(f"{path}, line {line}: more cells than the header has. Quote any that holds a separator.")
        cells = {name: row[index].strip() if index < len(row) else "" for name, index in columns.items()}
        if name := next((name for name, cell in cells.items() if len(cell) > MAX_NAME), None):
            raise LbmError(f"{path}, line {line}: {name}: longer than {MAX_NAME} characters. Shorten it.")
        yield line, {name: printable(cell) for name, cell in cells.items()}


def _find_header(path: Path, text: str) -> tuple[int, list[str], Iterator[tuple[int, list[str]]]]:
    """Returns the header's line and cells, and the rows after it.

    The separator is the one that gives the two required columns.
    """
    declared = re.match(r'"?sep=([^\r\n"])', text, re.IGNORECASE)
    nearest = (1, "policy")
    for separator in declared[1] if declared else ",;\t":
        rows = _rows(path, text, separator)
        with contextlib.suppress(LbmError):  # Quotes look wrong with the wrong separator.
            for line, row in itertools.islice(rows, _HEADER_ROWS):
                header = [cell.strip().lower() for cell in row]
                if not (missing := [name for name in ("policy", "success") if name not in header]):
                    return line, header, rows
                if len(missing) == 1:
                    nearest = line, missing[0]
    raise LbmError(
        f"{path}, line {nearest[0]}: {nearest[1]}: no column has this name. Start with a header such as policy,success."
    )


def _rows(path: Path, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yields the rows that are not blank, each with the line where it starts."""
    stream = io.StringIO(text, newline="")
    line = 1
    reader = csv.reader(stream, delimiter=separator, skipinitialspace=separator != " ", strict=True)
    try:
        for row in reader:
            if "".join(row).strip():
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise LbmError(f"{path}, line {line}: not valid CSV: {error}. Check the quotes in that row.") from None


def _text(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise LbmError(f"{path} is larger than the limit of {MAX_BYTES // 2**20} MiB. Remove the columns of remarks.")
    for encoding in ("utf-16",) if content[:2] in (b"\xff\xfe", b"\xfe\xff") else ("utf-8-sig", "cp1252"):
        with contextlib.suppress(UnicodeError):
            if "\0" not in (text := content.decode(encoding)):
                return text
    raise LbmError(f"{path} is not CSV text. In the spreadsheet, save it as CSV UTF-8.")
