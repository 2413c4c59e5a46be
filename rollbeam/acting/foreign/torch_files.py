"""Loading a module that torch saved: whole, as TorchScript or as an exported program."""

import inspect
import io
import zipfile
from collections.abc import Mapping
from typing import Any

from rollbeam.acting.foreign.torch_modules import SAVED_IN_TRAINING, TRAINING_FLAGS, ModuleFunction
from rollbeam.acting.foreign.torch_runtime import import_torch, is_module, unpickling
from rollbeam.acting.policy_failure import PolicyFailure
from rollbeam.episodes.nests import Nest, leaves, map_nest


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
