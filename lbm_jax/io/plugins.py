"""The one loader of users' code. It runs what it is given, so a name must never come from a policy or a recording."""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from lbm_jax.errors import LbmError, in_users_code, suggest
from lbm_jax.io.storage import local_path

NAME_PATTERN = r"^(.+:\w+)?$"  # FILE.py:NAME or MODULE:NAME, or nothing.

_FILE_MODULE = "lbm_user_"  # Starts the name of a module that was run from its file.


class Picklable:
    """Lets objects of a user's class be pickled for this job's workers, where their file has yet to be run."""

    def __reduce__(self) -> tuple[Any, ...]:
        module = sys.modules[type(self).__module__]
        is_file = module.__name__.startswith(_FILE_MODULE)
        return _new_object, (f"{module.__file__}:{type(self).__name__}" if is_file else type(self),), vars(self)


def _new_object(kind: type | str) -> object:
    return object.__new__(_worker_class(kind) if isinstance(kind, str) else kind)


@functools.cache
def _worker_class(name: str) -> Any:
    return load_class("A worker", name, object)


def is_code(name: str) -> bool:
    """Tells `FILE.py:NAME` and `MODULE:NAME` from a folder, an address or a repository of the hub."""
    module, _, attribute = name.rpartition(":")
    return attribute.isidentifier() and (module.endswith(".py") or all(map(str.isidentifier, module.split("."))))


def anchored(name: str, folder: Path = Path()) -> str:
    """Returns the name with an absolute path for its file, which starts at `folder`. Any other name stays as it is."""
    module, _, attribute = name.rpartition(":")
    return f"{os.path.abspath(folder / local_path(module))}:{attribute}" if module.endswith(".py") else name


def find_file(where: object, name: str) -> Path:
    """Returns the file of `FILE.py:NAME` or `MODULE:NAME`, without running it. `where` starts an error's message."""
    module = name.rpartition(":")[0]
    if not module:
        raise LbmError(f"{where}: '{name}' names no class. Give FILE.py:CLASS or MODULE:CLASS.")
    path = None
    if module.endswith(".py"):
        path = local_path(module, f"{where}: ").absolute()
    else:
        top, *inner = module.split(".")  # Looking a submodule up would run its package.
        with contextlib.suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(top)
            files = [Path(spec.origin)] if spec and spec.origin and not inner else []
            for folder in (spec and inner and spec.submodule_search_locations) or ():
                files += [Path(folder, *inner).with_suffix(".py"), Path(folder, *inner, "__init__.py")]
            path = next(filter(Path.is_file, files), None)
    if not path or not path.is_file():
        raise LbmError(f"{where}: there is no {path or module}. Name a .py file, or an installed module.")
    return path


def run_file(path: Path) -> ModuleType:
    """Runs a Python file as a module of its own. It raises whatever the file does."""
    module = ModuleType(f"{_FILE_MODULE}{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # Dataclasses and pydantic look a class's annotations up there.
    exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    return module


def load_module(where: object, name: str) -> ModuleType:
    """Runs or imports the module of `FILE.py:NAME` or `MODULE:NAME`, and turns its errors into short messages."""
    path = find_file(where, name)
    module = name.rpartition(":")[0]
    try:
        return run_file(path) if module.endswith(".py") else importlib.import_module(module)
    except Exception as error:  # The user's own code may raise anything.
        raise LbmError(f"{where}: {in_users_code(path, error)}. Correct it, or the path.") from None


def load_class(where: object, name: str, base: type) -> Any:
    """Returns the subclass of `base` that `FILE.py:CLASS` or `MODULE:CLASS` names."""
    module, _, attribute = name.rpartition(":")
    found = vars(load_module(where, name))
    classes = {key: each for key, each in found.items() if isinstance(each, type) and issubclass(each, base)}
    if attribute not in classes:
        remedy = suggest(attribute, classes.keys() - {base.__name__})
        raise LbmError(f"{where}: {module} has no subclass '{attribute}' of lbm_jax's {base.__name__}. {remedy}")
    return classes[attribute]


def instantiate(where: object, name: str, base: type) -> Any:
    """Returns an instance of the class that `load_class` finds, made with no arguments."""
    kind = load_class(where, name, base)
    try:
        return kind()
    except Exception as error:  # The user's own code may raise anything.
        raise LbmError(f"{where}: {in_users_code(find_file(where, name), error)}. Correct it.") from None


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
