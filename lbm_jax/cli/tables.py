"""Tables on standard output."""

from collections.abc import Iterable, Sequence


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], *, text_columns: int = 1) -> None:
    """Prints an aligned table. The columns after the first `text_columns` hold numbers, and no cell is cut to fit."""
    lines = [headings, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (f"{cell:{'<' if n < text_columns else '>'}{widths[n]}}" for n, cell in enumerate(line))
        print("  ".join(cells).rstrip())
