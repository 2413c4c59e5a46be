"""Reading an ONNX model with the weight files beside it, and starting a session on them."""

import functools
import os
import posixpath
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rollbeam.errors import UsageError, describe, require
from rollbeam.io.storage import Location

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
