"""Matching an ONNX model's inputs to the leaves of a space, and putting values in the form each takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rollbeam.acting.policy_failure import PolicyFailure, refuse
from rollbeam.acting.space_leaves import Leaf, flat, one_hot_codes, value_counts
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import Discrete, MultiDiscrete, Space, Tensor, Text, TupleOf, leaf_spaces

_DTYPES = {"float": "float32", "double": "float64", "string": "object"}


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
