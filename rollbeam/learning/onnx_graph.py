"""An `ActorCritic` as an ONNX policy.

Actors get a new model for every fragment. torch's exporter takes seconds, so the graph is written here once
and only its weights are filled in each time.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from torch import nn

from rollbeam.acting.space_leaves import one_hot_codes
from rollbeam.episodes.nests import Array
from rollbeam.learning.actions import ActionLayout
from rollbeam.learning.features import Member
from rollbeam.learning.networks import STANDARD_DEVIATIONS_KEPT, ActorCritic, Encoder

# Old enough for any runtime since 2022.
_OPSET, _IR_VERSION = 17, 8
_ROWS = "rows"


class OnnxGraph:
    def __init__(self, network: ActorCritic, actions: ActionLayout) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        hidden = self._encoded(network.encoder)
        if network.lstm is not None:
            hidden = self._node("Concat", hidden, self._lstm(hidden, network.lstm.hidden_size), axis=1)
        parameters = self._layers(hidden, network.policy.layers, "policy.layers")
        if spreads := len(network.policy.log_std):
            shape = self._node("Concat", self._node("Shape", hidden, end=1), self._int(spreads), axis=0)
            joined = self._node("Concat", parameters, self._node("Expand", "policy.log_std", shape), axis=1)
            parameters = self._node("Gather", joined, "policy.order", axis=1)
        self._output("action_dist_inputs", parameters, TensorProto.FLOAT, [_ROWS, actions.width])
        value = self._node("Mul", self._layers(hidden, network.value.layers, "value.layers"), "value.scale")
        value = self._node("Reshape", self._node("Add", value, "value.shift"), self._int(-1))
        self._output("vf_preds", value, TensorProto.FLOAT, [_ROWS])
        self._output("weights_seq_no", "updates", TensorProto.INT64, [])

        used = {name for node in self._nodes for name in node.input}
        self._weights = [name for name in network.state_dict() if name in used]
        graph = helper.make_graph(self._nodes, "policy", self._inputs, self._outputs, self._constants)
        self._template = helper.make_model(
            graph,
            producer_name="rollbeam",
            ir_version=_IR_VERSION,
            opset_imports=[helper.make_opsetid("", _OPSET)],
        )
        helper.set_model_props(self._template, {"rollbeam.bounds": actions.bounds} if actions.bounds else {})

    def model(self, weights: Mapping[str, Array], updates: int) -> bytes:
        """The file's content, for arrays named as in the network's `state_dict`."""
        model = onnx.ModelProto()
        model.CopyFrom(self._template)
        arrays = {name: weights[name] for name in self._weights} | {"updates": np.array(updates, np.int64)}
        model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
        return bytes(model.SerializeToString())

    def _encoded(self, encoder: Encoder) -> str:
        features, parts = encoder.features, []
        given = {member: self._observed(member) for member in features.members}
        if features.vectors:
            joined = self._node("Concat", *(self._vector(given[m], m) for m in features.vectors), axis=1)
            standard = self._node("Div", self._node("Sub", joined, "encoder.shift"), "encoder.scale")
            limit = STANDARD_DEVIATIONS_KEPT
            parts.append(self._node("Clip", standard, self._float(-limit), self._float(limit)))
        for position, (member, layers) in enumerate(zip(features.images, encoder.cnns, strict=True)):
            image = self._node("Cast", given[member], to=TensorProto.FLOAT)
            if member.channels_last:
                image = self._node("Transpose", image, perm=[0, 3, 1, 2])
            image = self._node("Reshape", image, self._int(-1, *member.image_shape or ()))
            image = self._node("Mul", image, self._float(member.pixel_scale))
            parts.append(self._layers(image, layers, f"encoder.cnns.{position}"))
        return self._node("Concat", *parts, axis=1)

    def _observed(self, member: Member) -> str:
        name = f"obs.{member.path}" if member.path else "obs"
        if member.is_choice:
            kind = TensorProto.INT64
        else:
            kind = TensorProto.UINT8 if member.leaf.dtype == "uint8" else TensorProto.FLOAT
        self._inputs.append(helper.make_tensor_value_info(name, kind, [_ROWS, *member.leaf.shape]))
        return name

    def _vector(self, values: str, member: Member) -> str:
        values = self._node("Reshape", values, self._int(-1, member.leaf.size))
        if member.is_choice:
            elements, codes = one_hot_codes(member.leaf)
            picked = self._node("Gather", values, self._int(*elements), axis=1)
            values = self._node("Equal", picked, self._int(*codes))
        return self._node("Cast", values, to=TensorProto.FLOAT)

    def _layers(self, values: str, layers: nn.Module, prefix: str) -> str:
        for name, layer in layers.named_children():
            own = f"{prefix}.{name}.weight", f"{prefix}.{name}.bias"
            if isinstance(layer, nn.Linear):
                values = self._node("Gemm", values, *own, transB=1)
            elif isinstance(layer, nn.Conv2d):
                values = self._node("Conv", values, *own, strides=layer.stride, pads=[*layer.padding] * 2)
            else:
                values = self._node(
                    {nn.Tanh: "Tanh", nn.ReLU: "Relu", nn.Flatten: "Flatten"}[type(layer)], values
                )
        return values

    def _lstm(self, inputs: str, size: int) -> str:
        def block(values: str, position: int) -> str:
            bounds = self._int(position * size), self._int((position + 1) * size)
            return self._node("Slice", values, *bounds, self._int(1))

        self._inputs.append(helper.make_tensor_value_info("state_in", TensorProto.FLOAT, [_ROWS, 2 * size]))
        gates = self._node(
            "Add",
            self._node("Gemm", inputs, "lstm.weight_ih_l0", "lstm.bias_ih_l0", transB=1),
            self._node("Gemm", block("state_in", 0), "lstm.weight_hh_l0", "lstm.bias_hh_l0", transB=1),
        )
        admit, keep, reveal = (self._node("Sigmoid", block(gates, position)) for position in (0, 1, 3))
        added = self._node("Mul", admit, self._node("Tanh", block(gates, 2)))
        cell = self._node("Add", self._node("Mul", keep, block("state_in", 1)), added)
        output = self._node("Mul", reveal, self._node("Tanh", cell))
        self._output(
            "state_out", self._node("Concat", output, cell, axis=1), TensorProto.FLOAT, [_ROWS, 2 * size]
        )
        return output

    def _node(self, operation: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operation}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(operation, inputs, [name], **attributes))
        return name

    def _output(self, name: str, source: str, kind: int, shape: list[str | int]) -> None:
        self._nodes.append(helper.make_node("Identity", [source], [name]))
        self._outputs.append(helper.make_tensor_value_info(name, kind, shape))

    def _int(self, *values: int) -> str:
        return self._constant(np.array(values, np.int64))

    def _float(self, value: float) -> str:
        return self._constant(np.array(value, np.float32))

    def _constant(self, array: Array) -> str:
        self._constants.append(numpy_helper.from_array(array, f"constant_{len(self._constants)}"))
        return str(self._constants[-1].name)
