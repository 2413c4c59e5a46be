"""A policy in an ONNX file. docs/policies.md gives the contract."""

from dataclasses import replace
from typing import Any

import numpy as np

from rollbeam.acting.model_policy import ModelPolicy
from rollbeam.acting.onnx_files import OnnxFiles, OwnModel
from rollbeam.acting.onnx_inputs import ModelInput, Port, match_inputs
from rollbeam.acting.policy_failure import PolicyFailure
from rollbeam.acting.policy_options import PolicyOptions
from rollbeam.acting.space_leaves import split
from rollbeam.acting.state_buffer import StateBuffer
from rollbeam.episodes.nests import Array, Nest
from rollbeam.episodes.spaces import Space
from rollbeam.errors import describe

ONNX_OPTIONS = ("output", "inputs", "epsilon", "bounds", "mask", "logged")
_METADATA_PREFIX = "rollbeam."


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
