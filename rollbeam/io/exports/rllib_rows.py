"""RLlib's rows: Parquet with one step in each row."""

import base64
import json
import math
import pickle
from dataclasses import dataclass

import lz4.frame
import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.columns import decode
from rollbeam.episodes.nests import Array, Nest, map_nest
from rollbeam.episodes.spaces import Space, Tensor, Text
from rollbeam.episodes.spec import PIECE_COLUMNS
from rollbeam.episodes.transitions import to_transitions
from rollbeam.errors import UsageError, option
from rollbeam.io.exports.contract import ExportContents, Writer, lacks_value
from rollbeam.io.exports.options import ExportOptions
from rollbeam.io.exports.outlet import ExportFiles
from rollbeam.io.exports.rllib_actions import ModuleColumns, reading_advice
from rollbeam.io.exports.rotation import ParquetFiles
from rollbeam.io.formats.rllib.columns import EXPORTED_MARK
from rollbeam.io.records import Json

# Parquet takes tens of bytes of memory for each element of a list.
_SLICE_BYTES = 4 << 20


class RllibRowsWriter(Writer):
    suffixes = (".parquet",)
    rotates = holds_open_episodes = holds_unknown_rewards = True

    @dataclass(frozen=True)
    class Options:
        pack: tuple[str, ...] = ()

        def __post_init__(self) -> None:
            for name in self.pack:
                if name in (*PIECE_COLUMNS, "rewards", "infos", "agent_id", "module_id"):
                    raise UsageError(
                        "RLlib never unpacks it",
                        "Pack obs, actions or a model output.",
                        place=option("pack", name),
                    )

    @classmethod
    def advice(cls, summary: Json) -> list[str]:
        return reading_advice(summary)

    def __init__(self, options: ExportOptions, contents: ExportContents, output: ExportFiles) -> None:
        super().__init__(options, contents, output)
        self._columns, spec = ModuleColumns(self), contents.schema.spec
        spaces = {"obs": spec.observation, "new_obs": spec.observation, "actions": spec.action}
        spaces |= {name: extra.space for name, extra in self._columns.extras.items()}
        if unknown := [name for name in self.format_options.pack if name not in spaces]:
            raise UsageError(
                "there is no such column",
                f"Choose from {', '.join(spaces)}.",
                place=option("pack", unknown[0]),
            )
        packed = {*self.format_options.pack, *(name for name, space in spaces.items() if _only_packed(space))}
        if packed & {"obs", "new_obs"}:  # RLlib unpacks both or neither.
            packed |= {"obs", "new_obs"}
        self._packed = [name for name in spaces if name in packed]
        self._lacks_new_obs = False
        self._files = ParquetFiles(options, output)

    def write(self, batch: Episodes) -> None:
        for part in batch.split(_SLICE_BYTES):
            self._files.write(self._rows(part))

    def _rows(self, batch: Episodes) -> pa.RecordBatch:
        flat, arrays = to_transitions(batch), self._columns.arrays(batch)
        known = ~lacks_value(flat["new_obs"])
        self._lacks_new_obs |= not known.all()
        present = flat["new_obs"] if known.all() else flat["new_obs"].filter(known)
        field, new_obs = self._encoded("new_obs", decode(present, batch.spec.observation), len(present))
        if not known.all():
            new_obs = new_obs.take(pa.array(np.cumsum(known) - 1, mask=~known))
        columns = [
            (flat.field("eps_id"), flat["eps_id"]),
            (flat.field("t").with_metadata(EXPORTED_MARK), flat["t"]),
            self._encoded("obs", batch.obs, len(flat)),
            self._encoded("actions", arrays.pop("actions"), len(flat)),
            (flat.field("rewards"), flat["rewards"]),
            (field, new_obs),
            *((flat.field(name), flat[name]) for name in ("terminateds", "truncateds")),
            *(self._encoded(name, values, len(flat)) for name, values in arrays.items()),
        ]
        return pa.record_batch([cells for _, cells in columns], pa.schema([field for field, _ in columns]))

    def _encoded(self, name: str, values: Nest, rows: int) -> tuple[pa.Field, pa.Array]:
        metadata = None
        if name in self._packed:
            cells = pa.array((_packed_cell(values, row) for row in range(rows)), pa.string())
        elif values.ndim == 1:
            cells = pa.array(values, pa.string() if values.dtype == object else None)
        else:
            cells = _lists(values)
            if values.ndim > 2:  # Ray's tensor type, which it recognises by these two keys.
                shape = json.dumps(values.shape[1:])
                metadata = {
                    "ARROW:extension:name": "ray.data.arrow_tensor_v2",
                    "ARROW:extension:metadata": shape,
                }
        return pa.field(name, cells.type, metadata=metadata), cells

    def finish(self) -> Json:
        self._files.finish()
        settings: Json = {"input_compress_columns": self._packed}
        if self.totals.rewarded_steps < self.totals.steps:
            self.warn("RLlib reads unknown rewards as NaN, so only BC can learn from these rows.")
        if self._lacks_new_obs:
            settings["ignore_final_observation"] = True
            self.warn(
                "Some steps have no next observation, so RLlib needs ignore_final_observation=True. "
                "It then takes every new_obs to be zeros, which suits BC only."
            )
        return self._columns.settings(**settings)

    def close(self) -> None:
        self._files.close()


def _only_packed(space: Space) -> bool:
    """Ray gives back structs as dicts of flat lists, and has no type for some dtypes."""
    if isinstance(space, Tensor):
        odd = np.dtype(space.dtype).itemsize > 8 or not space.size
        return odd or (len(space.shape) > 1 and space.dtype in ("bool", "float16"))
    return not isinstance(space, Text)


def _packed_cell(values: Nest, row: int) -> bytes:
    # A copy, because an array that is read-only when pickled is so when loaded.
    value = map_nest(lambda leaf: leaf[row].copy() if leaf.ndim > 1 else leaf[row], values)
    return base64.b64encode(lz4.frame.compress(pickle.dumps(value, protocol=5)))


def _lists(values: Array) -> pa.Array:
    offsets = np.arange(len(values) + 1) * math.prod(values.shape[1:])
    kind = pa.LargeListArray if values.ndim > 2 else pa.ListArray
    return kind.from_arrays(offsets, pa.array(values.reshape(-1)))
