"""What Minari's and D4RL's HDF5 files share."""

import contextlib
from collections.abc import Iterator
from typing import Any

from rollbeam.episodes.nests import Array, Nest
from rollbeam.episodes.spaces import DictOf, Space, TupleOf, named_members
from rollbeam.errors import DataError, describe, require
from rollbeam.io.exports.contract import Writer
from rollbeam.io.exports.extras import Extra, choose_extras, has_floats

# HDF5 caches 1 MiB of chunks for a dataset, and rereads a larger one for each append.
_CHUNK_BYTES = 256 << 10
# Below this, a chunk index takes more than compression saves.
_SMALL_BYTES = 16 << 10


def import_h5py(format_name: str) -> Any:
    return require("h5py", extra="formats", purpose=f"writing {format_name}")


def unusable_name(name: str, space: Space) -> str | None:
    """The first of `name` and the keys in `space` that cannot name an HDF5 object."""
    if name in ("", ".") or "/" in name or "\0" in name:
        return name
    members = named_members(space) if isinstance(space, DictOf | TupleOf) else ()
    return next((key for member in members if (key := unusable_name(*member)) is not None), None)


def info_columns(writer: Writer) -> dict[str, Extra]:
    """The columns for the `infos` group. The environment's own infos stay JSON text, under `json`."""
    spec = writer.contents.schema.spec
    if spec.actions_as_logged and has_floats(spec.action):
        writer.warn(
            "The actions are as they were logged, and may not be what the environment received: "
            "RLlib logs its module's sample, before scaling and clipping."
        )
    extras = choose_extras(writer, lambda name, space: unusable_name(name, space) is None)
    if "infos" in extras and "json" not in extras:
        extras["json"] = extras.pop("infos")
    return extras


class Hdf5File:
    """A new file of arrays that grow by rows."""

    def __init__(self, format_name: str, path: str) -> None:
        self._h5py, self.path = import_h5py(format_name), path
        self.root = self._h5py.File(path, "w", locking=False)

    def append(self, group: Any, name: str, values: Nest, *, is_all: bool = False) -> None:
        """Add rows to the arrays of a nest. `is_all` says that none came before and none will follow."""
        if isinstance(values, tuple):
            values = {f"_index_{position}": member for position, member in enumerate(values)}
        with _as_os_error():
            if isinstance(values, dict):
                inner = group.require_group(name)
                for key, member in values.items():
                    self.append(inner, key, member, is_all=is_all)
            else:
                self._append_array(group, name, values, is_all)

    def _append_array(self, group: Any, name: str, values: Array, is_all: bool) -> None:
        is_text = values.dtype == object
        if is_text and "\0" in "".join(values):
            raise DataError(
                "HDF5 cannot hold text with a NUL character", "Export to jsonl instead.", place=name
            )
        dtype, shape = self._h5py.string_dtype() if is_text else values.dtype, values.shape[1:]
        if is_all and values.nbytes < _SMALL_BYTES:
            group.create_dataset(name, data=values, dtype=dtype)
            return
        if name not in group:
            rows = max(1, _CHUNK_BYTES // max(1, values[0:1].nbytes))
            group.create_dataset(
                name,
                (0, *shape),
                dtype,
                maxshape=(None, *(size or None for size in shape)),
                chunks=(min(rows, len(values)) if is_all else rows, *(size or 1 for size in shape)),
                compression="gzip",  # The one filter that every HDF5 reader has.
                compression_opts=1,
            )
        array = group[name]
        array.resize(len(array) + len(values), axis=0)
        array[-len(values) :] = values

    def finish(self) -> str:
        with _as_os_error():
            self.root.close()
        return self.path

    def close(self) -> None:
        with contextlib.suppress(OSError, RuntimeError):  # Still open only after a failure, already raised.
            self.root.close()


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    """h5py reports some failed writes as RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        raise OSError(describe(error)) from error
