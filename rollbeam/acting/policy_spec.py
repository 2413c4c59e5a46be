"""The recipe for a policy: small enough to send to workers, which each load their own."""

import functools
import hashlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from rollbeam.acting.builtin_policies import TablePolicy, load_random
from rollbeam.acting.factory_fingerprint import digest, module_source
from rollbeam.acting.factory_policy import FactoryPolicy
from rollbeam.acting.imports import is_reference, load_attribute
from rollbeam.acting.onnx_files import OnnxFiles, read_policy_file
from rollbeam.acting.onnx_policy import ONNX_OPTIONS, OnnxPolicy
from rollbeam.acting.policy import Policy
from rollbeam.acting.policy_failure import PolicyFailure
from rollbeam.acting.policy_options import PolicyOptions
from rollbeam.episodes.spaces import Space
from rollbeam.errors import UsageError
from rollbeam.io.storage import Location, StorageOptions
from rollbeam.io.stores.secrets import without_secrets

Factory: TypeAlias = Callable[..., Any]
PolicyLike: TypeAlias = "str | os.PathLike[str] | Factory | tuple[Factory, str] | PolicySpec"

_OPTIONS = {
    "random": ("mask", "logged"),
    "table": ("epsilon", "mask"),
    "onnx": ONNX_OPTIONS,
    "factory": ("output", "epsilon", "bounds", "mask", "logged", "version"),
}
# A path may hold commas, so the options start after its extension.
_FILE = re.compile(r"(.*?\.(json|onnx))\s*(?:,(.*))?", re.IGNORECASE | re.DOTALL)
_KINDS = "Give random, a .json table, an .onnx file or package.module:factory."


@dataclass(frozen=True)
class PolicySpec:
    name: str
    kind: str
    source: Location | str | Factory
    options: PolicyOptions

    @classmethod
    def parse(cls, spec: PolicyLike, storage_options: StorageOptions = None) -> "PolicySpec":
        """Check the syntax, reading nothing. A callable takes options as `(factory, "output=logits")`."""
        if isinstance(spec, PolicySpec):
            return spec
        source: Location | str | Factory
        if isinstance(spec, str | os.PathLike):
            text = os.fspath(spec).strip()
            name, _, options = text.partition(",")
            source = name = name.strip()
            file = _FILE.fullmatch(text)
            if name == "random":
                kind = "random"
            elif is_reference(name) and not (file and file[1] == name):
                kind = "factory"
            elif file:
                kind, options = "table" if file[2].lower() == "json" else "onnx", file[3] or ""
                source = Location.of(file[1], storage_options)
                name = source.name
            else:
                raise UsageError(f"{without_secrets(text)!r} is not a policy. {_KINDS}")
        else:
            source, options = spec if isinstance(spec, tuple) and len(spec) == 2 else (spec, "")
            if not callable(source) or not isinstance(options, str):
                raise UsageError(f"a {type(spec).__name__} is not a policy. {_KINDS}")
            kind, name = "factory", _name_of(source)
        parsed = PolicyOptions.parse(_pairs(options, name), _OPTIONS[kind], f"policy {name}")
        return cls(f"{name},{options}" if options else name, kind, source, parsed)

    def fingerprint(self) -> str:
        """A hash of what decides the policy's behaviour. Moving or renaming a file does not change it."""
        options = sorted(
            (name, str(value)) for name, value in self.options.given().items() if name != "logged"
        )
        parts = [self.kind.encode(), repr(options).encode()]
        if isinstance(self.source, Location):
            parts += OnnxFiles.read(self.source).contents if self.kind == "onnx" else [self._table()]
        elif self.kind == "factory":
            parts.append(digest(self._factory()))
            if isinstance(self.source, str):
                parts += [self.source.encode(), module_source(self.source.partition(":")[0]).encode()]
        return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()

    def load(self, observation_space: Space, action_space: Space) -> Policy:
        """Build the policy. A mismatch with the spaces that shows without running it is a UsageError."""
        common = self.name, observation_space, action_space, self.options
        try:
            if self.kind == "random":
                return load_random(*common)
            if self.kind == "factory":
                return FactoryPolicy(*common, self._factory())
            if self.kind == "table":
                return TablePolicy(*common, self._table())
            assert isinstance(self.source, Location)
            return OnnxPolicy(*common, OnnxFiles.read(self.source))
        except PolicyFailure as error:
            raise UsageError(f"policy {self.name}: {error}") from error

    def _table(self) -> bytes:
        assert isinstance(self.source, Location)
        return read_policy_file(self.source)

    def _factory(self) -> Any:
        return load_attribute(self.source) if isinstance(self.source, str) else self.source


def _name_of(factory: Factory) -> str:
    while isinstance(factory, functools.partial):
        factory = factory.func
    named = factory if hasattr(factory, "__qualname__") else type(factory)
    return f"{named.__module__}:{named.__qualname__}"


def _pairs(options: str, policy: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for option in filter(str.strip, options.split(",")):
        name, _, value = (part.strip() for part in option.partition("="))
        if name in pairs:
            raise UsageError(f"policy {policy}: the option {name} comes twice. Give it once.")
        pairs[name] = value
    return pairs
