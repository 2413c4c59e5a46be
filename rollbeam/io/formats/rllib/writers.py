"""Writing RLlib's rows and episodes, with actions on its modules' scale and the settings that read them.

RLlib's learners take logged actions as the module's own output; only its old stack reads
`actions_in_input_normalized`. When the module acts, `normalize_actions` (the default) stretches [-1, 1] over
each bounded Box of floats and adds `low` to each bounded Box of integers. An export holds the inverse.
"""

import base64
import json
import math
import pickle
from dataclasses import dataclass
from typing import Any

import lz4.frame
import msgpack
import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import BATCH_BYTES, Ending, Episodes
from rollbeam.episodes.columns import decode
from rollbeam.episodes.infos import decode_info
from rollbeam.episodes.nests import Array, Nest, leaves, map_nest
from rollbeam.episodes.schema import PIECE_COLUMNS
from rollbeam.episodes.spaces import (
    Box,
    DictOf,
    Discrete,
    MultiDiscrete,
    Space,
    Tensor,
    Text,
    TupleOf,
    leaf_spaces,
)
from rollbeam.episodes.transitions import to_transitions
from rollbeam.errors import DataError, UsageError, option
from rollbeam.io.dataset.metadata import Json
from rollbeam.io.export.rotation import ParquetFiles
from rollbeam.io.export.sequences import EpisodeSlice, Extra, SequenceWriter, choose_extras, has_floats
from rollbeam.io.export.writer import ExportContents, ExportFiles, ExportOptions, Writer, lacks_value
from rollbeam.io.formats.rllib.columns import EXPORTED_MARK
from rollbeam.io.msgpack_arrays import encode_array

# Parquet takes tens of bytes of memory for each element of a list.
_SLICE_BYTES = 4 << 20
# An episode is one cell, which is copied a few times on its way, and Parquet's cells end at 2 GiB.
MAX_EPISODE_BYTES = 1 << 30
# RLlib draws one train batch from each read, and by default never reads again. Larger reads waste steps.
_STEPS_PER_READ = 256


class ModuleColumns:
    """The columns of an RLlib export besides the observations."""

    def __init__(self, writer: Writer) -> None:
        self._writer, spec = writer, writer.contents.schema.spec
        self._space, leaves = spec.action, [leaf for _, leaf in leaf_spaces(spec.action)]
        self._environment: Json = {}
        self._stretched: list[Box] = []
        self.extras: dict[str, Extra] = choose_extras(writer)
        if spec.actions_as_logged and has_floats(spec.action):
            if writer.contents.has_received_actions:
                raise DataError(
                    "the source mixes actions on the environment's scale with imported ones on the scale of "
                    "RLlib's module",
                    "Export each kind from a dataset of its own.",
                    place=writer.options.destination,
                )
            writer.warn(
                "The actions are as they were logged, so they are taken to be on the module's scale "
                "already. Set normalize_actions and clip_actions as in the run that logged them."
            )
        elif any(type(leaf) is Tensor and has_floats(leaf) for leaf in leaves):
            self._environment = {"normalize_actions": False, "clip_actions": True}
            writer.warn(
                "The source does not declare the actions' bounds, so they stay on the environment's scale "
                f"and RLlib needs normalize_actions=False. Give {option('spaces', 'ENV')} to have them "
                "scaled."
            )
        elif not spec.actions_as_logged:
            self._stretched = [leaf for leaf in leaves if isinstance(leaf, Box) and _is_stretched(leaf)]
        if self._stretched:
            self._environment = {"normalize_actions": True}
            if "action_dist_inputs" in self.extras and "raw_actions" not in self.extras:
                del self.extras["action_dist_inputs"]
                writer.warn("Dropped action_dist_inputs, which describes the actions before their scaling.")
        if any(isinstance(leaf, Discrete | MultiDiscrete) and np.any(leaf.start) for leaf in leaves):
            writer.warn(
                f"The actions of {spec.action} do not count from 0, as RLlib's default modules do. "
                "They are exported unchanged."
            )

    def arrays(self, batch: Episodes) -> dict[str, Nest]:
        extras = {name: extra.values(batch) for name, extra in self.extras.items()}
        if not self._stretched:
            return {"actions": batch.actions, **extras}
        if "action_logp" in extras:  # Squeezing a variable raises its density by the same factor.
            radii = [_centre_and_radius(box)[1] for box in self._stretched if has_floats(box)]
            gain = sum(np.log(radius).sum() for radius in radii)
            extras["action_logp"] = extras["action_logp"] + gain
            if "action_prob" in extras and has_floats(self.extras["action_prob"].space):
                extras["action_prob"] = map_nest(lambda chance: chance * np.exp(gain), extras["action_prob"])
        return {"actions": self._normalised(batch.actions, self._space), **extras}

    def settings(self, **offline_data: Any) -> Json:
        # A list, because RLlib turns s3:// into s3:/ in a plain string.
        reading = {"input_": [self._writer.options.destination.url], **offline_data}
        return {"rllib": {"offline_data": reading, "environment": self._environment}}

    def _normalised(self, actions: Nest, space: Space) -> Nest:
        if isinstance(space, DictOf):
            return {key: self._normalised(actions[key], member) for key, member in space.members}
        if isinstance(space, TupleOf):
            return tuple(map(self._normalised, actions, space.members))
        if not isinstance(space, Box) or space not in self._stretched:
            return actions
        if not has_floats(space):
            return actions - space.bounds()[0]
        centre, radius = _centre_and_radius(space)
        return ((actions - centre) / radius).astype(space.dtype)


def _is_stretched(box: Box) -> bool:
    """Whether RLlib changes the module's output on its way to this Box."""
    low, high = box.bounds()
    if box.dtype in ("float32", "float64"):
        is_unit = (low == -1).all() and (high == 1).all()
        return bool(np.isfinite(low).all() and np.isfinite(high).all() and not is_unit)
    return bool(low.dtype.kind in "iu" and low.any())


def _centre_and_radius(box: Box) -> tuple[Array, Array]:
    # Halved first, because high - low can overflow.
    low, high = (side.astype(np.float64) / 2 for side in box.bounds())
    return low + high, np.where(high > low, high - low, 1.0)


def reading_advice(summary: Json) -> list[str]:
    lines = ["Read it in RLlib with:"]
    for method, settings in summary["rllib"].items():
        if arguments := ", ".join(f"{name}={value!r}" for name, value in settings.items()):
            lines.append(f"  config.{method}({arguments})")
    return lines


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


class RllibEpisodesWriter(SequenceWriter):
    suffixes = (".parquet",)
    rotates = True

    def __init__(self, options: ExportOptions, contents: ExportContents, output: ExportFiles) -> None:
        super().__init__(options, contents, output)
        self._columns = ModuleColumns(self)
        self._stretches: list[dict[str, Nest]] = []
        self._cells: list[bytes] = []
        self._stretch_bytes = self._cell_bytes = self._episodes = 0
        self._files = ParquetFiles(options, output)

    def arrays(self, batch: Episodes) -> dict[str, Nest]:
        return {"rewards": batch.rewards, **self._columns.arrays(batch)}

    def extend(self, stretch: EpisodeSlice) -> None:
        self._stretches.append(stretch.columns)
        self._stretch_bytes += sum(leaf.nbytes for leaf in leaves(stretch.columns))
        self._check_size(stretch, self._stretch_bytes)
        if stretch.ending == Ending.OPEN:
            return
        columns = stretch.columns
        if len(self._stretches) > 1:
            columns = map_nest(lambda *parts: np.concatenate(parts), *self._stretches)
        self.abandon()
        self._cells.append(msgpack.packb(self._state(stretch, columns), default=_encoded))
        self._check_size(stretch, len(self._cells[-1]))
        self._episodes += 1
        self._cell_bytes += len(self._cells[-1])
        if self._cell_bytes >= BATCH_BYTES:
            self._flush()

    def abandon(self) -> None:
        self._stretches, self._stretch_bytes = [], 0

    def _check_size(self, stretch: EpisodeSlice, size: int) -> None:
        if size > MAX_EPISODE_BYTES:
            raise DataError(
                f"it takes more than {MAX_EPISODE_BYTES:,} bytes, the limit for one cell of {self.name}",
                "Export to rllib-rows or minari instead.",
                place=f"episode {stretch.eps_id}",
            )

    def _state(self, last: EpisodeSlice, columns: dict[str, Nest]) -> Json:
        steps, outputs = last.first_t + last.length, dict(columns)
        texts = outputs.pop("infos", None)
        infos = [{}] * steps if texts is None else [self._info(text) for text in texts]
        return {
            "id_": last.eps_id,
            "agent_id": None,
            "module_id": None,
            "multi_agent_episode_id": None,
            "observations": _buffer(outputs.pop("obs")),
            "actions": _buffer(outputs.pop("actions")),
            "rewards": _buffer(outputs.pop("rewards")),
            "infos": _buffer([{}, *infos], stacked=False),  # The first is the reset's, which rows lack.
            "extra_model_outputs": {name: _buffer(values) for name, values in outputs.items()} or None,
            "is_terminated": bool(last.ending & Ending.TERMINATED),
            "is_truncated": bool(last.ending & Ending.TRUNCATED),
            "t_started": 0,
            "t": steps,
            "_observation_space": None,  # RLlib's learners take the spaces from their config.
            "_action_space": None,
            "_start_time": None,
            "_last_step_time": None,
            "custom_data": {},
        }

    def _info(self, text: Any) -> Any:
        try:
            return self._packable(decode_info(text))
        except DataError:  # A source's own column of that name, which is kept as it is.
            return {"infos": text}

    def _packable(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype == object:
            value = value.tolist()  # msgpack-numpy would pickle it.
        if isinstance(value, dict):
            return {self._key(key): self._packable(member) for key, member in value.items()}
        if isinstance(value, list | tuple):
            return [self._packable(member) for member in value]
        if isinstance(value, int) and not -(1 << 63) <= value < 1 << 64:
            self.warn("Integers beyond 64 bits in infos are written as text, since msgpack has none.")
            return str(value)
        return value

    def _key(self, key: Any) -> str:
        if not isinstance(key, str):
            self.warn("All keys in infos are written as text, since RLlib's reader refuses others.")
        return str(key)

    def _flush(self) -> None:
        cells, self._cells, self._cell_bytes = pa.array(self._cells, pa.binary()), [], 0
        self._files.write(pa.record_batch({"item": cells}))

    @classmethod
    def advice(cls, summary: Json) -> list[str]:
        marwil = "For whole-episode returns, MARWIL also needs the buffer class in docs/exporting.md."
        return [*reading_advice(summary), marwil]

    def finish(self) -> Json:
        self.warn_of_breaks()
        self._flush()
        self._files.finish()
        per_read = max(1, _STEPS_PER_READ * self._episodes // max(1, self.totals.steps))
        return self._columns.settings(input_read_episodes=True, input_read_batch_size=per_read)

    def close(self) -> None:
        self._files.close()


def _buffer(data: Any, *, stacked: bool = True) -> Json:
    return {"data": data, "lookback": 0, "finalized": stacked, "space": None}


def _encoded(value: Array | np.generic) -> Any:
    """Text goes as numpy's own strings, since an array of objects would be pickled."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        if any(text.endswith("\0") for text in value):
            raise DataError("numpy's strings cannot end in a NUL character", "Export to jsonl instead.")
        value = value.astype(str)
    return encode_array(value)
