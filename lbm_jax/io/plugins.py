"""A user's own code: a class named as `FILE.py:CLASS` or `MODULE:CLASS`, and the files that it consists of."""

import ast
import contextlib
import hashlib
import importlib.util
import runpy
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lbm_jax.errors import LbmError, in_users_code, suggest
from lbm_jax.io.storage import local_path


def file_of(name: str) -> object:
    """That of a class which has been instantiated, as a traceback names it."""
    module = name.rpartition(":")[0]
    return local_path(module) if module.endswith(".py") else getattr(sys.modules.get(module), "__file__", module)


def instantiate(flag: str, name: str, base: type) -> Any:
    """It runs the user's code, so `name` must never come from a recording, a policy or a log."""
    module, _, attribute = name.rpartition(":")
    if not module:
        raise LbmError(f"{flag}: '{name}' names no class. Give FILE.py:CLASS or MODULE:CLASS.")
    path = local_path(module, f"{flag}: ") if module.endswith(".py") else None
    try:
        found = runpy.run_path(str(path)) if path else vars(importlib.import_module(module))
        classes = {key: each for key, each in found.items() if isinstance(each, type) and issubclass(each, base)}
        if attribute in classes:
            return classes[attribute]()
    except Exception as error:  # The user's own code.
        raise LbmError(f"{flag}: {in_users_code(path or module, error)}. Correct it, or the path.") from None
    remedy = suggest(attribute, classes.keys() - {base.__name__})
    raise LbmError(f"{flag}: {module} has no subclass '{attribute}' of lbm_jax.{base.__name__}. {remedy}")


def code_digest(path: Path) -> str:
    """Digests a Python file and the user's own modules that it imports, however indirectly. It runs none of them."""
    digests: dict[Path, bytes] = {}
    pending = [path]
    while pending:
        if (file := pending.pop()) not in digests:
            source = file.read_bytes()
            digests[file] = hashlib.sha256(source).digest()
            with contextlib.suppress(SyntaxError, ValueError):  # Running the file reports it.
                pending += _imported_files(ast.parse(source), file)
    return hashlib.sha256(b"".join(sorted(digests.values()))).hexdigest()


def _imported_files(tree: ast.Module, file: Path) -> Iterator[Path]:
    """Yields the files that a module may import from outside the installed packages. A package counts whole."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.level:
            yield from file.absolute().parents[node.level - 1].rglob("*.py")
        elif isinstance(node, ast.ImportFrom) and node.module:
            names.add(node.module.partition(".")[0])
    installed = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    for spec in filter(None, map(importlib.util.find_spec, names - {"lbm_jax", "__main__"})):
        for folder in spec.submodule_search_locations or ():
            if not folder.startswith(installed):
                yield from Path(folder).rglob("*.py")
        if spec.origin and spec.origin.endswith(".py") and not spec.origin.startswith(installed):
            yield Path(spec.origin)
