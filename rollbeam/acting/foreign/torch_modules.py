"""An `nn.Module` as the function that a factory returns."""

import copy
import functools
import hashlib
import inspect
import io
from collections.abc import Mapping, Sequence
from typing import Any

import cloudpickle
import numpy as np

from rollbeam.acting.factory_fingerprint import object_digest
from rollbeam.acting.foreign.torch_runtime import gaussian_parameters, import_torch, inference, seeded
from rollbeam.acting.policy_failure import PolicyFailure
from rollbeam.episodes.nests import Array, Nest, map_nest
from rollbeam.errors import describe

# Where these operators take the flag that tracing turns into a constant.
TRAINING_FLAGS = {"dropout": 2, "dropout_": 2, "feature_dropout": 2, "alpha_dropout": 2, "batch_norm": 5}
SAVED_IN_TRAINING = (
    "it was traced or exported in training mode, which is now part of it",
    "Call eval() before saving it.",
)


def private_copy(module: Any) -> Any:
    """A copy on the CPU in eval mode, so that the caller's module stays as it is."""
    torch = import_torch()
    # deepcopy refuses tensors that came out of a computation, such as a remembered activation.
    computed = {
        id(value): value.detach().clone()
        for part in module.modules()
        for value in vars(part).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    try:
        with torch.no_grad():  # TorchScript copies its weights by an operation that autograd would follow.
            copied = copy.deepcopy(module, computed).cpu().eval()
    except Exception as error:
        raise PolicyFailure(
            f"the module cannot be copied in eval mode ({describe(error)})",
            "Save it, and give the file; or give a factory that returns a function.",
        ) from error
    copied.zero_grad()
    return copied


def weights_digest(module: Any) -> bytes:
    torch, hasher = import_torch(), hashlib.sha256()
    for name, value in (module.state_dict() | dict(module.named_buffers())).items():
        if not isinstance(value, torch.Tensor) or value.is_quantized:
            hasher.update(object_digest((name, value)))
            continue
        hasher.update(repr((name, value.dtype, tuple(value.shape))).encode())
        # As bytes, because numpy has no bfloat16.
        hasher.update(value.detach().cpu().to_dense().contiguous().reshape(-1).view(torch.uint8).numpy())
    return hasher.digest()


class ModuleCopy:
    """A factory for a module as it was when given. Unlike some modules, it can be sent to workers."""

    def __init__(self, module: Any) -> None:
        torch = import_torch()
        self._held = private_copy(module)
        if isinstance(module, torch.jit.ScriptModule):
            file = io.BytesIO()
            torch.jit.save(self._held, file)
            self._held = file.getvalue()

    def __getstate__(self) -> bytes:
        # Plain pickle would only name a class from the user's script. Gymnasium requires cloudpickle.
        return bytes(cloudpickle.dumps(vars(self)))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))

    def __call__(self) -> Any:
        if isinstance(self._held, bytes):
            return import_torch().jit.load(io.BytesIO(self._held))
        return self._held

    @functools.cached_property
    def fingerprint(self) -> bytes:
        """A hash that is sent with the copy, as a worker has no source for a class in the user's script."""
        module = self()
        code = [part.code for part in module.modules() if hasattr(part, "code")]
        return object_digest(code if isinstance(self._held, bytes) else module) + weights_digest(module)


class ModuleFunction:
    """Calls a module with tensors, and names the distributions that it returns."""

    def __init__(self, module: Any, parameters: Sequence[str], initial_state: Any) -> None:
        self._module, self._takes_rng = module, "rng" in parameters
        self.initial_state = initial_state
        floats = (weight.dtype for weight in module.parameters() if weight.is_floating_point())
        self._dtype = next(floats, import_torch().float32)
        names = dict.fromkeys(["observations", *parameters[1:], "rng"])
        self.__signature__ = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        )

    @classmethod
    def of(cls, module: Any) -> "ModuleFunction":
        module = private_copy(module)
        if not isinstance(module, import_torch().jit.ScriptModule):
            parameters = list(inspect.signature(module.forward).parameters)
        elif not hasattr(module, "forward"):
            raise PolicyFailure("the TorchScript module has no forward method", "Script or trace that one.")
        else:
            parameters = [argument.name for argument in module.forward.schema.arguments[1:]]
            graph = module.inlined_graph  # Its nodes are valid only while it is held.
            for operator, position in TRAINING_FLAGS.items():
                nodes = graph.findAllNodes(f"aten::{operator}")
                if any(node.inputsAt(position).toIValue() for node in nodes):
                    raise PolicyFailure(*SAVED_IN_TRAINING)
        return cls(module, parameters, getattr(module, "initial_state", None))

    def __call__(self, obs: Nest, rng: np.random.Generator, **memory: Nest) -> Any:
        obs, keywords = map_nest(self._tensor, (obs, memory))
        if self._takes_rng:
            keywords["rng"] = rng
        # Seeded, so that a module that samples its own actions repeats with the run's seed.
        with inference(), seeded(int(rng.integers(2**63))):
            return _declared(self.forward(obs, keywords))

    def forward(self, obs: Nest, keywords: dict[str, Any]) -> Any:
        return self._module(obs, **keywords)

    def _tensor(self, values: Array) -> Any:
        if values.dtype.kind not in "biuf":
            return values
        tensor = import_torch().from_numpy(values)
        return tensor.to(self._dtype) if tensor.is_floating_point() else tensor


def _declared(result: Any) -> Any:
    """The outputs, with each distribution replaced by its parameters under the name that describes them."""
    distribution = import_torch().distributions.Distribution
    if not isinstance(result, Mapping):
        parts = tuple(result) if isinstance(result, tuple | list) else (result,)
        if not any(isinstance(part, distribution) for part in parts):
            return map_nest(_for_numpy, parts if isinstance(result, list) else result)
        result = {f"output_{position}": part for position, part in enumerate(parts)}
    outputs = dict(
        _parameters(part) if isinstance(part, distribution) else (name, part) for name, part in result.items()
    )
    if len(outputs) < len(result):
        raise PolicyFailure(
            "the module returns several distributions, or one beside its own parameters",
            "Return one, or join their parameters as action_dist_inputs.",
        )
    return map_nest(_for_numpy, outputs)


def _for_numpy(value: Any) -> Any:
    return value.float() if getattr(value, "dtype", None) is import_torch().bfloat16 else value


def _parameters(distribution: Any) -> tuple[str, Any]:
    known = import_torch().distributions
    # By method, not class: a subclass may change the density, as squashing ones do.
    while type(distribution).log_prob is known.Independent.log_prob:
        distribution = distribution.base_dist
    if type(distribution).log_prob in (known.Categorical.log_prob, known.Bernoulli.log_prob):
        return "logits", distribution.logits
    if type(distribution).log_prob is known.Normal.log_prob:
        return "gaussian", gaussian_parameters(distribution)
    raise PolicyFailure(
        f"the module returns a {type(distribution).__name__} distribution",
        "Return a Categorical, Bernoulli or Normal; for tanh of a Normal, return the Normal and append "
        ",bounds=squash.",
    )
