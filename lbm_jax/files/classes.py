"""A user's own class, named as `FILE.py:CLASS` or `MODULE:CLASS`."""

import importlib
import runpy
import sys
from typing import Any

from lbm_jax.errors import LbmError, in_users_code, suggest
from lbm_jax.files.paths import local_path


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
