"""Finding, naming and fingerprinting a user's environments and factories, alike in every process."""

import dis
import functools
import hashlib
import importlib
import inspect
import io
import json
import os
import pickle
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from rollbeam.episodes.infos import to_json_value
from rollbeam.errors import UsageError, describe
from rollbeam.io.storage.secrets import HIDDEN, names_a_secret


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


def module_source(name: str | None) -> str:
    """A hash of a module's file. A script or a notebook has none that says what its names now mean."""
    if name == "__main__":
        return ""
    try:
        with open(inspect.getsourcefile(sys.modules[name or ""]) or "", "rb") as file:
            return hashlib.sha256(file.read()).hexdigest()
    except (KeyError, TypeError, OSError):
        return ""


class _Describer(pickle.Pickler):
    """Replaces what pickle would name without its content, or write differently each time."""

    def __init__(self, file: io.BytesIO, enclosing: tuple[int, ...]) -> None:
        super().__init__(file, protocol=4)
        self._enclosing = enclosing

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType):
            if id(value) in self._enclosing:
                return value.__qualname__
            source = module_source(value.__module__)
            # A name such as <lambda> does not pick out one function of a module.
            code = value.__code__ if "<" in value.__qualname__ or not source else None
            held = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values(), *_closure(value)]
            if value.__module__ == "__main__":
                held += [value.__globals__.get(name) for name in _global_names(value.__code__)]
            return value.__module__, value.__qualname__, source, code, self._each(held, value)
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_consts, value.co_names
        if isinstance(value, types.MethodType):
            return self._each([value.__func__, value.__self__], value)
        if isinstance(value, types.ModuleType):
            return value.__name__
        if isinstance(value, type) and value.__module__ == "__main__" and id(value) not in self._enclosing:
            own = sorted(vars(value).items())
            members = [
                each for name, each in own if isinstance(each, types.FunctionType) or not name.startswith("_")
            ]
            return value.__qualname__, self._each([*value.__bases__, *members], value)
        if isinstance(value, type):
            return value.__module__, value.__qualname__, _own_source(value)
        if isinstance(value, set | frozenset):
            return sorted(self._each(list(value), value))
        if hasattr(type(value), "detach") and hasattr(type(value), "numpy"):
            return [value.detach().cpu().numpy()]  # A pickled tensor holds its address.
        return None

    def _each(self, values: list[Any], owner: object) -> list[bytes]:
        return [object_digest(value, (*self._enclosing, id(owner))) for value in values]


def _own_source(kind: type) -> str:
    # The standard library and numpy change with their releases, which says nothing about the policy.
    package = kind.__module__.partition(".")[0]
    return "" if package in sys.stdlib_module_names or package == "numpy" else module_source(kind.__module__)


def _global_names(code: types.CodeType) -> list[str]:
    loaded = [
        step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    ]
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return sorted({*loaded, *(name for each in inner for name in _global_names(each))})


def _closure(function: types.FunctionType) -> list[Any]:
    # Reading an empty cell would raise.
    return [cell.cell_contents for cell in function.__closure__ or () if " empty>" not in repr(cell)]


def object_digest(value: Any, enclosing: tuple[int, ...] = ()) -> bytes:
    """A hash of `value`. What cannot be pickled, such as a lock or a session, counts by its type."""
    # Without the memo, equal values give equal bytes however they are shared; cycles need it.
    for without_memo in (True, False):
        file = io.BytesIO()
        describer = _Describer(file, enclosing)
        describer.fast = without_memo
        try:
            describer.dump(value)
        except Exception:
            continue
        return hashlib.sha256(file.getvalue()).digest()
    if isinstance(value, dict | list | tuple):
        parts = list(value.items() if isinstance(value, dict) else value)
    else:  # The last three are those of a functools.partial.
        parts = [getattr(value, name, None) for name in ("__dict__", "func", "args", "keywords")]
    inner = [] if id(value) in enclosing else [object_digest(part, (*enclosing, id(value))) for part in parts]
    return object_digest((type(value), inner))


class Identified:
    """An object that has worked out its own name and fingerprint."""

    name: str
    fingerprint: bytes


def name_of(source: Any) -> str:
    """An id as it is, and a factory as `package.module:name`."""
    if isinstance(source, str):
        return source
    if isinstance(source, Identified):
        return source.name
    if isinstance(source, functools.partial):
        return f"partial({name_of(source.func)})"
    named = source if hasattr(source, "__qualname__") else type(source)
    return f"{named.__module__}:{named.__qualname__}"


def digest(*values: Any) -> str:
    """A hash of the values. The order of a dict's keys does not matter."""
    # A repr will not do for other objects: it often holds an address.
    described = to_json_value(values, _fingerprint)
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()


def _fingerprint(value: Any) -> str:
    return (value.fingerprint if isinstance(value, Identified) else object_digest(value)).hex()


def without_secrets(text: str, kwargs: Mapping[str, Any]) -> str:
    for secret in _secrets(kwargs, False):
        text = text.replace(secret, HIDDEN)
    return text


def _secrets(value: Any, secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, member in value.items():
            yield from _secrets(member, secret or names_a_secret(key))
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _secrets(member, secret)
    elif secret and isinstance(value, str) and value:
        yield value
