"""RLlib's episodes: Parquet with the state of one `SingleAgentEpisode` in each cell, as msgpack-numpy."""

from typing import Any

import msgpack
import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import BATCH_BYTES, Ending, Episodes
from rollbeam.episodes.infos import decode_info
from rollbeam.episodes.nests import Array, Nest, leaves, map_nest
from rollbeam.errors import DataError
from rollbeam.io.exports.contract import ExportContents
from rollbeam.io.exports.options import ExportOptions
from rollbeam.io.exports.outlet import ExportFiles
from rollbeam.io.exports.rllib_actions import ModuleColumns, reading_advice
from rollbeam.io.exports.rotation import ParquetFiles
from rollbeam.io.exports.sequences import EpisodeSlice, SequenceWriter
from rollbeam.io.msgpack_arrays import encode_array
from rollbeam.io.records import Json

# An episode is one cell, which is copied a few times on its way, and Parquet's cells end at 2 GiB.
MAX_EPISODE_BYTES = 1 << 30
# RLlib draws one train batch from each read, and by default never reads again. Larger reads waste steps.
_STEPS_PER_READ = 256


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
