"""Torch modules as policies: loading, copying and running them without changing the process's state."""

import contextlib
import copy
import functools
import hashlib
import inspect
import io
import os
import sys
import threading
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import cloudpickle
import numpy as np

from rollbeam.acting.identity import object_digest
from rollbeam.acting.policies.distributions import PolicyFailure
from rollbeam.episodes.nests import Array, Nest, leaves, map_nest
from rollbeam.errors import RollbeamError, describe, require

# torch has one generator for the whole process, and a worker may have several threads.
_GENERATOR_LOCK = threading.RLock()
# Where these operators take the flag that tracing turns into a constant.
TRAINING_FLAGS = {"dropout": 2, "dropout_": 2, "feature_dropout": 2, "alpha_dropout": 2, "batch_norm": 5}
SAVED_IN_TRAINING = (
    "it was traced or exported in training mode, which is now part of it",
    "Call eval() before saving it.",
)


def import_torch() -> Any:
    return require("torch", extra="learn", purpose="A torch policy")


def is_module(value: object) -> bool:
    """Whether it is an `nn.Module`. Nothing can be one before torch is imported."""
    nn = sys.modules.get("torch.nn")
    return isinstance(value, getattr(nn, "Module", ()))


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's generator, if torch is imported, and afterwards put back the caller's."""
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    if generator is None:
        yield
        return
    with _GENERATOR_LOCK:
        state = generator.get_state()
        generator.manual_seed(seed)
        try:
            yield
        finally:
            generator.set_state(state)


@contextlib.contextmanager
def inference() -> Iterator[None]:
    """No gradients, and one thread: workers already fill the cores, and it fixes the order of sums."""
    torch = import_torch()
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        with torch.no_grad():
            yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


@contextlib.contextmanager
def unpickling(what: str, remedy: str) -> Iterator[None]:
    """Explains a failure to rebuild saved objects. Their classes may be in the working folder."""
    if "" not in sys.path and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        with seeded(0):
            yield
    except RollbeamError:
        raise
    except Exception as error:
        if isinstance(error, ImportError) or "Can't get attribute" in str(error):
            remedy = "Put the classes that it uses in a module that can be imported here."
        raise PolicyFailure(f"it does not load as {what} ({describe(error)})", remedy) from error


def gaussian_parameters(normal: Any) -> Any:
    """The means, then the log standard deviations, of a `torch.distributions.Normal` with a batch axis."""
    mean, std = (part.reshape(len(part), -1).double() for part in (normal.loc, normal.scale))
    return import_torch().cat([mean, std.log()], dim=1)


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


def load_torch_file(data: bytes) -> ModuleFunction:
    """Load a module from a torch file.

    The content decides the format, since all three are often called `.pt`.
    """
    torch = import_torch()
    with unpickling("a torch module", "Save it again, and copy it whole."):
        names = zipfile.ZipFile(io.BytesIO(data)).namelist() if data.startswith(b"PK") else []
        members = {name.partition("/")[2] for name in names}
        if "archive_format" in members:
            return _Exported(torch.export.load(io.BytesIO(data)))
        if "constants.pkl" in members:
            saved = torch.jit.load(io.BytesIO(data), map_location="cpu")
        else:
            saved = torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
    if is_module(saved):
        return ModuleFunction.of(saved)
    found = "a state_dict or another dict" if isinstance(saved, Mapping) else f"a {type(saved).__name__}"
    raise PolicyFailure(
        f"the file holds {found}, not a module",
        "Save the module itself with torch.save(module, path), or give package.module:factory for a "
        "function that builds it and loads these weights.",
    )


class _Exported(ModuleFunction):
    """An exported program takes its inputs exactly as its example did, and has no eval mode."""

    def __init__(self, program: Any) -> None:
        torch, nodes = import_torch(), list(program.graph.nodes)
        for node in nodes:
            position = TRAINING_FLAGS.get(str(node.target).removeprefix("aten.").partition(".")[0])
            if node.op == "call_function" and position and node.args[position]:
                raise PolicyFailure(*SAVED_IN_TRAINING)
        module, (arguments, keywords) = program.module(), program.example_inputs
        self._names = list(inspect.signature(module.forward).parameters)
        self._positional = len(arguments)
        example = dict(zip(self._names, arguments, strict=False)) | keywords
        state = (
            map_nest(lambda rows: torch.zeros_like(rows[0]), example["state"]) if "state" in example else None
        )
        first = next(node for node in nodes if node.name in program.graph_signature.user_inputs)
        rows = first.meta["val"].shape[0]
        self._row_by_row = isinstance(rows, int)
        if self._row_by_row and rows != 1:
            raise PolicyFailure(
                f"it was exported for exactly {rows} rows",
                "Export it with a batch axis first, and dynamic_shapes=({0: torch.export.Dim('batch')},).",
            )
        super().__init__(module, self._names, state)

    def forward(self, obs: Nest, keywords: dict[str, Any]) -> Any:
        inputs = {self._names[0]: obs, **keywords}
        if not self._row_by_row:
            return self._call(inputs)
        rows = range(len(next(leaves(obs))))
        results = [self._call(map_nest(lambda leaf, row=row: leaf[row : row + 1], inputs)) for row in rows]
        return map_nest(_joined, *results)

    def _call(self, inputs: dict[str, Any]) -> Any:
        arguments = [inputs.pop(name) for name in self._names[: self._positional]]
        result = self._module(*arguments, **inputs)
        return tuple(result) if isinstance(result, list) else result


def _joined(*parts: Any) -> Any:
    """Single rows as a batch. An output without a batch axis, such as a shared log_std, gains one."""
    torch = import_torch()
    return torch.cat(parts) if parts[0].shape[:1] == (1,) else torch.stack(parts)
