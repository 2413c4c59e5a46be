"""Policies in ONNX files: loading, feeding and running them. docs/policies.md has the contract."""

import functools
import math
import os
import posixpath
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rollbeam.acting.policies.base import PolicyOptions, StateBuffer
from rollbeam.acting.policies.distributions import PolicyFailure, refuse
from rollbeam.acting.policies.model import ModelPolicy
from rollbeam.acting.space_leaves import Leaf, flat, one_hot_codes, split, value_counts
from rollbeam.episodes.nests import Array, Nest
from rollbeam.episodes.spaces import Discrete, MultiDiscrete, Space, Tensor, Text, TupleOf, leaf_spaces
from rollbeam.errors import UsageError, describe, require
from rollbeam.io.storage.location import Location

# The fields of onnx.proto that lead to a tensor, by number. The onnx package is not needed to act.
_MESSAGES = {
    "Model": {7: "Graph", 25: "Function"},
    "Function": {7: "Node", 11: "Attribute"},
    "Graph": {1: "Node", 5: "Tensor", 15: "SparseTensor"},
    "Node": {5: "Attribute"},
    "Attribute": {5: "Tensor", 6: "Graph", 10: "Tensor", 11: "Graph", 22: "SparseTensor", 23: "SparseTensor"},
    "SparseTensor": {1: "Tensor", 2: "Tensor"},
    "Tensor": {13: "ExternalData"},
    "ExternalData": {1: "", 2: ""},
}
_EXPORT_AGAIN = "Export it again, and copy it whole."
_DTYPES = {"float": "float32", "double": "float64", "string": "object"}
ONNX_OPTIONS = ("output", "inputs", "epsilon", "bounds", "mask", "logged")
_METADATA_PREFIX = "rollbeam."


def read_policy_file(location: Location, remedy: str = "Check the policy's path.") -> bytes:
    try:
        return location.read_bytes()
    except FileNotFoundError as error:
        raise UsageError("there is no such file", remedy, place=location) from error


def _require(module: str) -> Any:
    return require(module, extra="onnx", purpose="An ONNX policy")


@functools.cache
def _model_class() -> Any:
    descriptors = _require("google.protobuf.descriptor_pb2")
    field = descriptors.FieldDescriptorProto
    file = descriptors.FileDescriptorProto(name="onnx_tensors.proto", package="outline")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, kind in fields.items():
            added = message.field.add(name=f"field{number}", number=number)
            if kind:
                added.label, added.type, added.type_name = field.LABEL_REPEATED, field.TYPE_MESSAGE, kind
            else:
                added.label, added.type = field.LABEL_OPTIONAL, field.TYPE_BYTES
    return _require("google.protobuf.message_factory").GetMessages([file])["outline.Model"]


def _external_names(message: Any) -> Iterator[str]:
    if message.DESCRIPTOR.name != "ExternalData":
        for _, children in message.ListFields():
            for child in children:
                yield from _external_names(child)
    elif message.field1 == b"location":
        yield message.field2.decode()


def _stays_beside(model: Location, name: str) -> bool:
    if posixpath.isabs(name) or ".." in name.split("/") or not name or set(name) & set("\\:\0"):
        return False
    if not model.is_local:
        return True
    # A linked model may have its weights linked to the same place, as download caches do.
    folders = os.path.realpath(model.parent.url), os.path.dirname(os.path.realpath(model.url))
    target = os.path.realpath((model.parent / name).url)
    return any(os.path.commonpath([folder, target]) == folder for folder in folders)


def _runtime() -> Any:
    # The variable is read once, on import; the call covers a runtime that was imported before.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    runtime = _require("onnxruntime")
    runtime.disable_telemetry_events()
    return runtime


def _new_session(model: str | bytes) -> Any:
    runtime = _runtime()
    options = runtime.SessionOptions()
    # Workers already fill the cores, and one thread keeps the order of sums fixed.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4  # Errors reach us as exceptions.
    return runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


@dataclass(frozen=True)
class OwnModel:
    """A model that we made, so it names no other file."""

    model: bytes

    def start_session(self) -> Any:
        return _new_session(self.model)


@dataclass(frozen=True)
class OnnxFiles:
    location: Location
    model: bytes
    external: dict[str, bytes]

    @classmethod
    def read(cls, location: Location) -> "OnnxFiles":
        model, outline = read_policy_file(location), _model_class()
        try:
            names = sorted(set(_external_names(outline.FromString(model))))
        except (_require("google.protobuf.message").DecodeError, UnicodeError) as error:
            raise UsageError(
                f"not an ONNX model ({describe(error)})", _EXPORT_AGAIN, place=location
            ) from error
        external = {}
        for name in names:
            if not _stays_beside(location, name):
                raise UsageError(
                    f"its weights are in {name!r}, outside the model's folder",
                    "Export it with the weights beside it.",
                    place=location,
                )
            external[name] = read_policy_file(
                location.parent / name, f"It holds the weights of {location.name}, so copy it too."
            )
        return cls(location, model, external)

    @property
    def contents(self) -> list[bytes]:
        return [self.model, *self.external.values()]

    def start_session(self) -> Any:
        _runtime()
        # A private folder, so that the runtime can find no file but those checked above.
        with tempfile.TemporaryDirectory(prefix="rollbeam-", ignore_cleanup_errors=True) as folder:
            model = Location.of(folder) / self.location.name
            model.write_bytes(self.model)
            for name, data in self.external.items():
                (model.parent / name).write_bytes(data)
            try:
                return _new_session(model.url)
            except Exception as error:
                cause = describe(error).replace(model.url, self.location.name)
                raise UsageError(f"it does not load ({cause})", _EXPORT_AGAIN, place=self.location) from error


@dataclass(frozen=True)
class Port:
    """An input or output of the graph. `role` is its name after renaming; None is a dynamic size."""

    name: str
    role: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]

    @classmethod
    def of(cls, node: Any, role: str) -> "Port":
        element = node.type.removeprefix("tensor(").removesuffix(")")
        try:
            dtype = np.dtype(_DTYPES.get(element, element))
        except (TypeError, ValueError, SyntaxError) as error:
            raise PolicyFailure(f"{node.name} is a {node.type}", "Export it as a plain tensor.") from error
        sizes = tuple(size if isinstance(size, int) else None for size in node.shape)
        return cls(node.name, role, dtype, sizes)

    def with_batch(self) -> "Port":
        return replace(self, shape=(1, *self.shape))

    @property
    def row_size(self) -> int | None:
        return None if None in self.shape[1:] else math.prod(size or 0 for size in self.shape[1:])

    def __str__(self) -> str:
        return f"{self.name} {['?' if size is None else size for size in self.shape]}".replace("'", "")


@dataclass(frozen=True)
class ModelInput:
    """One input, made from the leaves at `positions`. A leaf with `codes` is one-hot encoded."""

    port: Port
    positions: tuple[int, ...]
    codes: tuple[tuple[Array, Array] | None, ...]  # Per column: the element to look at, and its value.
    row_shape: tuple[int, ...]

    def values(self, found: Sequence[Array], active: Array | None, *, check: bool) -> Array:
        parts = []
        for position, codes in zip(self.positions, self.codes, strict=True):
            part = np.asarray(found[position])
            if codes is not None:
                elements, part = part.size // len(part), flat(part)[:, codes[0]] == codes[1]
                if check:
                    message = (
                        f"the observation is out of range for the input {self.port}",
                        "Check the spaces.",
                    )
                    refuse(part.sum(axis=1) != elements, *message, active)
            parts.append(part)
        joined = parts[0] if len(parts) == 1 else np.concatenate(list(map(flat, parts)), axis=1)
        return np.ascontiguousarray(joined, self.port.dtype).reshape(len(joined), *self.row_shape)


def _feed(port: Port, found: Sequence[Leaf], positions: Sequence[int]) -> ModelInput | None:
    """How these leaves fill the input, if their shapes allow it. Axes are never reordered."""
    chosen, wanted = [found[position] for position in positions], port.shape[1:]
    if not port.shape or any(isinstance(leaf, Text) != (port.dtype == object) for leaf in chosen):
        return None
    shapes = [leaf.shape if isinstance(leaf, Tensor) else () for leaf in chosen]
    size = sum(map(math.prod, shapes))
    shape, plain = shapes[0] if len(shapes) == 1 else (size,), (None,) * len(chosen)
    if len(wanted) == len(shape) and all(w in (None, s) for w, s in zip(wanted, shape, strict=True)):
        return ModelInput(port, tuple(positions), plain, shape)
    long_axes = [axis for axis in wanted if axis != 1]
    row_shape = tuple(-1 if axis is None else axis for axis in wanted)
    if long_axes in ([axis for axis in shape if axis != 1], [size]) or wanted == (None,):
        return ModelInput(port, tuple(positions), plain, row_shape)
    if len(long_axes) != 1 or long_axes[0] is None:
        return None
    first = chosen[0]
    if len(chosen) == 1 and type(first) is Tensor and not first.shape and np.dtype(first.dtype).kind in "iu":
        chosen = [Discrete(first.dtype, (), long_axes[0])]  # The width stands in for the undeclared count.
    widths = [
        sum(value_counts(leaf)) if isinstance(leaf, Discrete | MultiDiscrete) else math.prod(own)
        for leaf, own in zip(chosen, shapes, strict=True)
    ]
    if sum(widths) != long_axes[0]:
        return None
    codes = (one_hot_codes(leaf) if isinstance(leaf, Discrete | MultiDiscrete) else None for leaf in chosen)
    return ModelInput(port, tuple(positions), tuple(codes), row_shape)


def _named(role: str, paths: Sequence[str], prefix: str) -> list[int]:
    """The leaves at or under the key that `role` names, with `.` or `_` between keys."""
    name = role.replace(".", "_")
    # torch's exporter puts the name of forward's parameter first, so try shorter and shorter endings.
    words = name.split("_")
    for ending in ("_".join(words[start:]) for start in range(len(words))):
        if ending.isdigit() and name not in (ending, f"{prefix}_{ending}"):
            continue  # Exporters number unnamed inputs, in ways that say nothing about a Tuple.
        matches = [
            position
            for position, path in enumerate(paths)
            if any("_".join(path.split(".")[:depth]) == ending for depth in range(1, path.count(".") + 2))
        ]
        if matches:
            return matches
    return []


def match_inputs(
    ports: Sequence[Port], space: Space, prefix: str, optional: Sequence[int] = (), joined: Sequence[str] = ()
) -> list[ModelInput]:
    """A feed for each port: by name, else by the only arrangement that fits.

    Args:
        prefix: What the whole value is called.
        optional: The leaves that a model may leave out without naming the others.
        joined: The keys that a single port takes, end to end.
    """
    paths, found = [path for path, _ in leaf_spaces(space)], [leaf for _, leaf in leaf_spaces(space)]
    problem = f"its inputs ({', '.join(map(str, ports))}) "
    keys = "+".join(paths) if len(paths) > 1 else "obs+state_in"
    naming = f"say what each input takes, in order, as in ,inputs={keys}"
    named = {port.name: _named(port.role, paths, prefix) for port in ports}
    if joined:
        groups = [_named(key, paths, prefix) for key in joined]
        if not all(groups):
            raise PolicyFailure(f"inputs= names a key that {space} lacks", f"Choose from {', '.join(paths)}.")
        named = {ports[0].name: [position for group in groups for position in group]}
    unnamed = [port for port in ports if not named[port.name]]
    rest = [position for position in range(len(found)) if not any(position in n for n in named.values())]
    plans = []
    for left in dict.fromkeys(
        [tuple(rest), tuple(p for p in rest if p not in optional)] if unnamed else [()]
    ):
        if len(unnamed) == len(left):
            shares = {port.name: [position] for port, position in zip(unnamed, left, strict=True)}
        elif len(unnamed) == 1 and left:
            shares = {unnamed[0].name: list(left)}
        else:
            continue
        feeds = [_feed(port, found, (named | shares)[port.name]) for port in ports]
        if all(feeds):
            plans.append([feed for feed in feeds if feed])
    if not plans:
        raise PolicyFailure(
            f"{problem}do not fit {space}", f"Use a model made for this environment, or {naming}."
        )
    # A dict passed to an exporter need not have been in the space's order.
    alike = len({port.shape for port in unnamed}) < len(unnamed) and not isinstance(space, TupleOf)
    if len(plans) > 1 or alike:
        raise PolicyFailure(f"{problem}fit {space} in more than one way", f"To choose, {naming}.")
    return plans[0]


class OnnxPolicy(ModelPolicy):
    def __init__(
        self,
        name: str,
        observation_space: Space,
        action_space: Space,
        options: PolicyOptions,
        files: OnnxFiles | OwnModel,
    ) -> None:
        self._session = session = files.start_session()
        super().__init__(name, observation_space, action_space, _with_metadata(options, session, name))
        inputs, outputs = session.get_inputs(), session.get_outputs()
        roles = self.expect_outputs([node.name for node in outputs])
        self._outputs = [Port.of(node, roles[node.name]) for node in outputs]
        declared = self.options.inputs
        self._joined = declared if len(inputs) == 1 and len(declared) > 1 else ()
        if not inputs or (len(declared) > len(inputs) and not self._joined):
            raise PolicyFailure(
                f"it has {len(inputs)} inputs, which is too few", "Check the export and inputs=."
            )
        names = [*declared, *(node.name for node in inputs[len(declared) :])]
        self._connect([Port.of(node, role) for node, role in zip(inputs, names, strict=False)])
        # States travel as one nest, under the name that ModelPolicy looks for.
        states = {port.name for port, _ in self._state_outputs.values()}
        self._plain = [port for port in self._outputs if port.name not in states]
        self._names = {port.name: port.role for port in self._plain}
        if states:
            self._names["state_out"] = "state_out"
        main = next(port for port in self._outputs if port.role == self._kind)
        width = (main if self._batched else main.with_batch()).row_size
        if width is not None and main.shape and self._kind != "actions":
            self.expect_width(2 * width if self._kind == "mean" else width)

    def use_weights_of(self, model: OwnModel) -> None:
        """Go on with a model that has the same graph."""
        self._session = model.start_session()

    def _connect(self, ports: list[Port]) -> None:
        first = next((port for port in ports if not port.role.startswith(("state_in", "prev_"))), ports[0])
        main = next(port for port in self._outputs if port.role == self._kind)
        # A model exported on a single observation, with no batch axis at all.
        bare = not first.shape or (
            len(first.shape) == len(main.shape) == 1
            and None not in (*first.shape, *main.shape)
            and first.shape != main.shape
        )
        try:
            self._bind(ports, first, batched=not bare)
        except PolicyFailure as failure:
            if bare or None in first.shape:
                raise
            try:
                self._bind(ports, first, batched=False)
            except PolicyFailure:
                raise failure from None

    def _bind(self, ports: list[Port], first: Port, *, batched: bool) -> None:
        self._batched, self._batch = batched, first.shape[0] if batched else 1
        ports = ports if batched else [port.with_batch() for port in ports]
        outputs = {port.role: port for port in self._outputs}
        self._state_inputs: dict[str, tuple[Port, int]] = {}
        self._state_outputs: dict[str, tuple[Port, int]] = {}
        self._previous: list[Port] = []
        initial, observations, actions = {}, [], []
        for port in ports:
            if port.role.startswith("state_in"):
                suffix = port.role.removeprefix("state_in")
                if f"state_out{suffix}" not in outputs:
                    raise PolicyFailure(
                        f"it takes {port.role} but gives no state_out{suffix}", "Add that output."
                    )
                # torch's recurrent layers keep the batch on the second axis.
                axis = port.shape.index(self._batch) if self._batch in port.shape else 0
                key = suffix.lstrip("_.")
                self._state_inputs[key], self._state_outputs[key] = (
                    (port, axis),
                    (outputs[f"state_out{suffix}"], axis),
                )
                initial[key] = np.zeros(_row_shape(port, axis), port.dtype)
            elif port.role.startswith("prev_action") and port.role.removeprefix("prev_") not in outputs:
                actions.append(port)
            elif port.role == "prev_reward" or (port.role.startswith("prev_") and port.role[5:] in outputs):
                _row_shape(port, 0)
                self._previous.append(port)
            else:
                observations.append(port)
        self._observation_feeds: list[ModelInput] = match_inputs(
            observations, self.observation_space, "obs", self.mask_leaves, self._joined
        )
        self._action_feeds = match_inputs(actions, self.action_space, "prev_action") if actions else []
        self.initial_state = initial[""] if list(initial) == [""] else initial or None
        self.is_recurrent = bool(initial or actions or self._previous)
        self.uses_rewards = any(port.role == "prev_reward" for port in self._previous)

    def run(
        self, obs: Nest, buffer: StateBuffer, active: Array | None, rng: np.random.Generator
    ) -> dict[str, Nest]:
        rows, found = len(buffer.prev_reward), split(obs, self.observation_space)
        inputs = {feed.port.name: feed.values(found, active, check=True) for feed in self._observation_feeds}
        if self.is_recurrent:
            inputs |= self._memory(buffer, rows)
        size = self._batch or rows
        if size == rows:
            results = self._call(inputs, rows)
        else:
            # The last call of a model with a fixed batch is filled up with repeats of the last row.
            filled = np.minimum(np.arange(rows + -rows % size), rows - 1)
            inputs = {name: values[filled] for name, values in inputs.items()}
            calls = [
                self._call({name: values[start : start + size] for name, values in inputs.items()}, size)
                for start in range(0, rows, size)
            ]
            results = {name: np.concatenate([call[name] for call in calls])[:rows] for name in calls[0]}
        outputs: dict[str, Nest] = {port.name: results[port.name] for port in self._plain}
        if self._state_outputs:
            state = {key: results[port.name] for key, (port, _) in self._state_outputs.items()}
            outputs["state_out"] = state if isinstance(self.initial_state, dict) else state[""]
        return outputs

    def _memory(self, buffer: StateBuffer, rows: int) -> dict[str, Array]:
        found = split(buffer.prev_action, self.action_space)
        inputs = {feed.port.name: feed.values(found, None, check=False) for feed in self._action_feeds}
        for key, (port, _) in self._state_inputs.items():
            inputs[port.name] = buffer.state[key] if isinstance(buffer.state, dict) else buffer.state
        for port in self._previous:
            shape = (rows, *_row_shape(port, 0))
            values = (
                buffer.prev_reward if port.role == "prev_reward" else buffer.prev_outputs.get(port.role[5:])
            )
            if values is not None and values.size != np.prod(shape):
                raise PolicyFailure(
                    f"the input {port} does not fit values of shape {values.shape}", "Correct it."
                )
            inputs[port.name] = (np.zeros(shape) if values is None else values.reshape(shape)).astype(
                port.dtype
            )
        return inputs

    def _call(self, inputs: dict[str, Array], rows: int) -> dict[str, Array]:
        """One run of the graph, from arrays with the rows first to arrays with the rows first."""
        if not self._batched:
            inputs = {name: values[0, ...] for name, values in inputs.items()}
        for port, axis in self._state_inputs.values():
            if axis:
                inputs[port.name] = np.ascontiguousarray(np.moveaxis(inputs[port.name], 0, axis))
        try:
            answers = self._session.run(None, inputs)
        except Exception as error:
            raise PolicyFailure(
                f"the model failed ({describe(error)})", "Check how it was exported."
            ) from error
        results = {}
        axes = {port.name: axis for port, axis in self._state_outputs.values()}
        for port, values in zip(self._outputs, answers, strict=True):
            if not self._batched:
                values = values[None]
            elif port.name in axes:
                values = np.moveaxis(values, axes[port.name], 0) if values.ndim > axes[port.name] else values
            elif port.role in ("log_std", "std") and self._kind == "mean" and values.ndim < 2:
                shared = values.size == self._heads.width // 2 if self._heads else len(values.ravel()) != rows
                values = np.tile(values, (rows, 1)) if shared else values
            elif port.role != self._kind and values.shape[:1] in ((), (1,)):
                values = np.repeat(np.atleast_1d(values), rows, axis=0)  # A constant, such as weights_seq_no.
            elif rows == 1 and values.shape[:1] != (1,):
                values = values[None]  # Squeezed by the model.
            results[port.name] = values
        return results


def _row_shape(port: Port, batch_axis: int) -> tuple[int, ...]:
    sizes = port.shape[:batch_axis] + port.shape[batch_axis + 1 :]
    if None in sizes:
        raise PolicyFailure(
            f"the input {port} has a dynamic size besides the batch", "Export it with that fixed."
        )
    return tuple(size or 0 for size in sizes)


def _with_metadata(options: PolicyOptions, session: Any, name: str) -> PolicyOptions:
    stored = {
        key.removeprefix(_METADATA_PREFIX): value
        for key, value in session.get_modelmeta().custom_metadata_map.items()
        if key.startswith(_METADATA_PREFIX)
    }
    return replace(PolicyOptions.parse(stored, ONNX_OPTIONS, f"the metadata of {name}"), **options.given())
