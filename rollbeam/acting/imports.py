"""Finding the object that a user names as `package.module:name`."""

import importlib
import os
import sys
from typing import Any

from rollbeam.errors import UsageError, describe


def is_reference(text: str) -> bool:
    """Whether `text` has the form `package.module:name`."""
    module, colon, name = text.partition(":")
    return bool(colon) and all(part.isidentifier() for part in (*module.split("."), *name.split(".")))


def load_attribute(reference: str) -> Any:
    """Import the module and return the attribute. The working folder is searched last."""
    if not is_reference(reference):
        raise UsageError(f"{reference!r} does not name a Python object", "Write it as package.module:name.")
    module_name, _, name = reference.partition(":")
    # `python script.py` finds modules beside the user; an installed command would not.
    if "" not in sys.path and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found: Any = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            remedy = "Install it, or run from its folder."
            if module_name.endswith(".py"):
                remedy = f"Leave out '.py': {module_name.removesuffix('.py')}:{name}."
            raise UsageError(f"there is no module {module_name!r}", remedy, place=reference) from error
        raise UsageError(
            f"importing {module_name} failed ({describe(error)})", "Correct that module.", place=reference
        ) from error
    for part in name.split("."):
        try:
            found = getattr(found, part)
        except AttributeError as error:
            raise UsageError(f"{module_name} has no {name!r}", "Check the name.", place=reference) from error
    return found
