"""HTML reports that need no other file, run no script, and show users' text as text."""

import base64
import io
import warnings
from pathlib import Path
from typing import Any

import jinja2

from lbm_jax.errors import LbmError
from lbm_jax.io import atomic


def check_name(out: Path) -> None:
    """Checks that `--out` names an HTML file."""
    if out.is_dir() or out.suffix.lower() not in (".html", ".htm"):
        raise LbmError(f"--out: {out} is not the name of a page. Give one that ends in .html.")


def png(figure: Any) -> bytes:
    """Renders a matplotlib figure as PNG."""
    content = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The page's tables show the names that the font lacks.
        figure.savefig(content, format="png", dpi=90)
    return content.getvalue()


def write(out: Path, package: str, **values: Any) -> None:
    """Writes a report to `out` from the `package`'s template `report.html`, which extends `page.html`."""
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(each, ".") for each in (package, __package__)])
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["png"] = lambda content: "data:image/png;base64," + base64.b64encode(content).decode()
    atomic.write_bytes(out, environment.get_template("report.html").render(values).encode(errors="replace"))
