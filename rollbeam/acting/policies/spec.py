"""`PolicySpec`, which names a policy and is small enough to send to workers, which each load their own."""

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from rollbeam.acting.identity import is_reference, load_attribute, module_source, object_digest
from rollbeam.acting.policies.base import Policy, PolicyOptions
from rollbeam.acting.policies.builtin import TablePolicy, load_random
from rollbeam.acting.policies.distributions import PolicyFailure
from rollbeam.acting.policies.factory import FactoryPolicy, module_weights
from rollbeam.acting.policies.onnx import ONNX_OPTIONS, OnnxFiles, OnnxPolicy, read_policy_file
from rollbeam.acting.policies.rllib import RllibFiles, load_rllib
from rollbeam.acting.policies.sb3 import SavedModel, is_sb3_model, load_sb3
from rollbeam.acting.policies.torch_modules import ModuleCopy, is_module, load_torch_file
from rollbeam.acting.policies.trained import Trained
from rollbeam.episodes.spaces import Space
from rollbeam.errors import UsageError
from rollbeam.io.storage.location import Location, StorageOptions
from rollbeam.io.storage.secrets import without_secrets

Factory: TypeAlias = Callable[..., Any]
PolicyLike: TypeAlias = "str | os.PathLike[str] | Factory | tuple[Factory, str] | PolicySpec"
_OPTIONS = {
    "random": ("mask", "logged"),
    "table": ("epsilon", "mask"),
    "onnx": ONNX_OPTIONS,
    "factory": ("output", "epsilon", "bounds", "mask", "logged", "version"),
    "torch": ("output", "epsilon", "bounds", "mask", "logged", "version"),
    "sb3": ("epsilon", "mask", "logged", "vecnormalize", "version"),
    "rllib": ("epsilon", "bounds", "mask", "logged", "version"),
}
_EXTENSIONS = {"json": "table", "onnx": "onnx", "pt": "torch", "pth": "torch", "pt2": "torch", "zip": "sb3"}
# A path may hold commas, so the options start after a file's extension or a folder's last slash.
_FILE = re.compile(rf"(.*?\.({'|'.join(_EXTENSIONS)}))\s*(?:,(.*))?", re.IGNORECASE | re.DOTALL)
_FOLDER = re.compile(r"(.*/[^/,]*|checkpoint_\d+)(?:,([^/]*))?", re.DOTALL)
_KINDS = (
    "Give random, a .json table, an .onnx, .pt, .pt2 or .zip file, an RLlib checkpoint as ./FOLDER, "
    "package.module:factory, or in Python a function of obs."
)


@dataclass(frozen=True)
class PolicySpec:
    name: str
    kind: str
    source: Location | str | Factory | SavedModel
    options: PolicyOptions
    statistics: Location | None = None
    # Of a function, taken when it was given. It may change what it holds as it runs, or in being pickled.
    given_digest: bytes = field(default=b"", repr=False)
    action_names: tuple[str, ...] = ()  # By which a function may label its outputs.

    @classmethod
    def parse(cls, spec: PolicyLike, storage_options: StorageOptions = None) -> "PolicySpec":
        """Check the syntax, reading nothing.

        An object takes options as `(module, "output=logits")`. A torch module or a model is copied.
        """
        if isinstance(spec, PolicySpec):
            return spec
        source: Any
        if isinstance(spec, str | os.PathLike):
            name, kind, source, options = _parse_text(spec, storage_options)
        else:
            source, options = spec if isinstance(spec, tuple) and len(spec) == 2 else (spec, "")
            if not (callable(source) or is_sb3_model(source)) or not isinstance(options, str):
                raise UsageError(f"a {type(spec).__name__} is not a policy", _KINDS)
            kind, name = "factory", _name_of(source)
            with _refusing(name):
                if is_sb3_model(source):
                    kind, source = "sb3", SavedModel.of(source)
                source = ModuleCopy(source) if is_module(source) else source
        parsed = PolicyOptions.parse(_pairs(options, name), _OPTIONS[kind], f"policy {name}")
        if parsed.vecnormalize and isinstance(source, SavedModel):
            raise UsageError(
                "a model brings the statistics of its own environment",
                "Leave out vecnormalize=.",
                place=f"policy {name}",
            )
        statistics = Location.of(parsed.vecnormalize, storage_options) if parsed.vecnormalize else None
        given = object_digest(source) if callable(source) and not isinstance(source, ModuleCopy) else b""
        return cls(f"{name},{options}" if options else name, kind, source, parsed, statistics, given)

    def fingerprint(self, spaces: tuple[Space, Space] | None = None) -> str:
        """A hash of what decides the policy's behaviour. Moving or renaming a file does not change it.

        No file is unpickled for it. It covers the weights of a module from a factory that takes the
        observation and action spaces only if `spaces` gives them.
        """
        given = self.options.given().items()
        options = sorted(
            (name, str(value)) for name, value in given if name not in ("logged", "vecnormalize")
        )
        parts = [self.kind.encode(), repr(options).encode()]
        if self.kind == "factory":
            with _refusing(self.name):
                parts += self._factory_parts(spaces)
        elif isinstance(self.source, SavedModel):
            parts.append(self.source.fingerprint)
        elif self.kind == "onnx":
            parts += OnnxFiles.read(self._location).contents
        elif self.kind == "rllib":
            parts += RllibFiles.read(self._location).contents
        elif self.kind != "random":
            parts += [read_policy_file(file) for file in (self._location, self.statistics) if file]
        return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()

    def load(self, observation_space: Space, action_space: Space) -> Policy:
        """Build the policy. A mismatch with the spaces that shows without running it is a UsageError."""
        common = self.name, observation_space, action_space, self.options
        with _refusing(self.name):
            if self.kind == "random":
                return load_random(*common)
            if self.kind == "factory":
                return FactoryPolicy(*common, self._factory(), self.action_names)
            if self.kind == "table":
                return TablePolicy(*common, read_policy_file(self._location))
            if self.kind == "onnx":
                return OnnxPolicy(*common, OnnxFiles.read(self._location))
            if self.kind == "torch":
                module = load_torch_file(read_policy_file(self._location))
                return FactoryPolicy(*common, lambda: module)
            function, route = self._trained(observation_space, action_space)
            # Their own libraries apply no mask, so one is used only when asked for.
            options = replace(self.options, bounds=route, mask=self.options.mask or "none")
            return FactoryPolicy(self.name, observation_space, action_space, options, lambda: function)

    @property
    def _location(self) -> Location:
        assert isinstance(self.source, Location)
        return self.source

    def _trained(self, observation_space: Space, action_space: Space) -> Trained:
        if self.kind == "rllib":
            saved = RllibFiles.read(self._location)
            return load_rllib(saved, observation_space, action_space, self.options.bounds)
        if isinstance(saved_model := self.source, SavedModel):
            return load_sb3(saved_model.data, saved_model.statistics, observation_space, action_space)
        model = read_policy_file(self._location)
        statistics = read_policy_file(self.statistics, "Check vecnormalize=.") if self.statistics else None
        return load_sb3(model, statistics, observation_space, action_space)

    def _factory(self) -> Any:
        found = load_attribute(self.source) if isinstance(self.source, str) else self.source
        return ModuleCopy(found) if is_module(found) else found

    def _factory_parts(self, spaces: tuple[Space, Space] | None) -> list[bytes]:
        factory = self._factory()
        parts = [
            factory.fingerprint
            if isinstance(factory, ModuleCopy)
            else self.given_digest or object_digest(factory)
        ]
        if isinstance(self.source, str):
            parts += [self.source.encode(), module_source(self.source.partition(":")[0]).encode()]
        weights = None if isinstance(factory, ModuleCopy) else module_weights(factory, spaces)
        return [*parts, weights] if weights else parts


@contextlib.contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        yield
    except PolicyFailure as error:
        raise UsageError(error, place=f"policy {name}") from error


def _parse_text(
    spec: str | os.PathLike[str], storage_options: StorageOptions
) -> tuple[str, str, Location | str, str]:
    """The name, kind, source and options."""
    text = os.fspath(spec).strip()
    name, _, options = text.partition(",")
    name, file = name.strip(), _FILE.fullmatch(text)
    if name == "random":
        return name, "random", name, options
    if is_reference(name) and not (file and file[1] == name):
        return name, "factory", name, options
    if file:
        location = Location.of(file[1], storage_options)
        return location.name, _EXTENSIONS[file[2].lower()], location, file[3] or ""
    # pathlib drops the "./" that marks a folder.
    if folder := _FOLDER.fullmatch(text if isinstance(spec, str) or "/" in text else f"./{text}"):
        location = Location.of(folder[1].strip(), storage_options)
        return location.name, "rllib", location, folder[2] or ""
    raise UsageError(f"{without_secrets(text)!r} is not a policy", _KINDS)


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
            raise UsageError(f"the option {name} comes twice", "Give it once.", place=f"policy {policy}")
        pairs[name] = value
    return pairs
