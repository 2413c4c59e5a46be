"""An `ActorCritic` as an ONNX policy.

Actors get a new model for every fragment, and an export takes about a second. So the graph is exported once,
and only its weights are filled in each time.
"""

import io
import warnings
from collections.abc import Mapping

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from rollbeam.acting.space_leaves import one_hot_codes
from rollbeam.episodes.nests import Array
from rollbeam.learning.features import InputLeaf
from rollbeam.learning.networks import ActionLayout, ActorCritic

_OPSET = 17  # Old enough for any runtime since 2022.
_UPDATES = "weights_seq_no"


class _Acting(nn.Module):
    """One step of the network, from the observation's leaves and perhaps a state."""

    def __init__(self, network: ActorCritic) -> None:
        super().__init__()
        self.network = network

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        network, features = self.network, self.network.encoder.features
        given, state = dict(zip(features.members, inputs, strict=False)), []
        vectors = [_vector(given[member], member) for member in features.vectors]
        images = [_image(given[member], member) for member in features.images]
        hidden = network.encoder.encode(torch.cat(vectors, dim=1) if vectors else None, images)
        if (lstm := network.lstm) is not None:
            # By its gates, since a runtime would reorder an LSTM's weights each time it loads them.
            output, cell = inputs[-1].chunk(2, dim=1)
            input_weight, state_weight, input_bias, state_bias = lstm.parameters()
            gates = nn.functional.linear(hidden, input_weight, input_bias)
            admit, keep, new, reveal = (gates + nn.functional.linear(output, state_weight, state_bias)).chunk(
                4, dim=1
            )
            cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
            output = reveal.sigmoid() * cell.tanh()
            hidden, state = torch.cat([hidden, output], dim=1), [torch.cat([output, cell], dim=1)]
        return *state, network.policy(hidden), network.value(hidden).reshape(-1)


def _vector(values: Tensor, member: InputLeaf) -> Tensor:
    values = values.reshape(-1, member.leaf.size)
    if member.is_choice:
        elements, codes = map(torch.tensor, one_hot_codes(member.leaf))
        values = values.index_select(1, elements) == codes
    return values.float()


def _image(values: Tensor, member: InputLeaf) -> Tensor:
    values = values.float().permute(0, 3, 1, 2) if member.channels_last else values.float()
    return values.reshape(-1, *member.image_shape or ())


def _example(member: InputLeaf) -> Tensor:
    dtype = (
        torch.int64 if member.is_choice else torch.uint8 if member.leaf.dtype == "uint8" else torch.float32
    )
    return torch.zeros(2, *member.leaf.shape, dtype=dtype)


class OnnxTemplate:
    """A network's graph, without its weights."""

    def __init__(self, network: ActorCritic, actions: ActionLayout) -> None:
        members, outputs = network.encoder.features.members, ["action_dist_inputs", "vf_preds"]
        inputs = {f"obs.{member.path}" if member.path else "obs": _example(member) for member in members}
        if network.lstm is not None:
            inputs["state_in"] = torch.zeros(2, 2 * network.lstm.hidden_size)
            outputs.insert(0, "state_out")
        content = io.BytesIO()
        # The newer exporter needs another package and takes many seconds. This one says that it is old.
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                _Acting(network),
                tuple(inputs.values()),
                content,  # type: ignore[arg-type]
                input_names=list(inputs),
                output_names=outputs,
                dynamic_axes={name: {0: "rows"} for name in [*inputs, *outputs]},
                opset_version=_OPSET,
                export_params=False,
                keep_initializers_as_inputs=True,  # Or weights that are equal now would become one.
                do_constant_folding=False,
                dynamo=False,
            )
        self._model = onnx.load_from_string(content.getvalue())
        graph = self._model.graph
        self._weights = [each.name for each in graph.input[len(inputs) :]]
        del graph.input[len(inputs) :]
        for output in graph.output:  # The exporter leaves some widths unnamed.
            sizes = output.type.tensor_type.shape.dim
            if len(sizes) == 2:
                sizes[1].dim_value = (
                    inputs["state_in"].shape[1] if output.name == "state_out" else actions.width
                )
        graph.node.append(onnx.helper.make_node("Identity", ["updates"], [_UPDATES]))
        graph.output.append(onnx.helper.make_tensor_value_info(_UPDATES, onnx.TensorProto.INT64, []))
        onnx.helper.set_model_props(
            self._model, {"rollbeam.bounds": actions.bounds} if actions.bounds else {}
        )

    def model(self, weights: Mapping[str, Array], updates: int) -> bytes:
        """The file's content, for arrays named as in the network's `state_dict`."""
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        arrays = {name: weights[name.removeprefix("network.")] for name in self._weights}
        arrays["updates"] = np.array(updates, np.int64)
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()
        )
        return bytes(model.SerializeToString())
