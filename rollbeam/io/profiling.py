"""What a report shows beyond the totals, gathered in memory that does not grow with the rows."""

from collections import Counter
from collections.abc import Iterator

import pyarrow as pa

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.spaces import row_bytes
from rollbeam.io.images import has_images
from rollbeam.io.parquet import DataFile
from rollbeam.io.sampling import EpisodeSample, StepSample

SAMPLED_EPISODES = 50_000
SAMPLED_ACTIONS = 50_000
SAMPLED_FRAMES = 6
_ACTION_BYTES = 8 << 20


class Profile:
    """The samples and sizes that `inspect --report` shows.

    `stored_bytes` come from a dataset's footers. Other sources have only `decoded_bytes`.
    """

    def __init__(self) -> None:
        self.episodes = EpisodeSample(SAMPLED_EPISODES)
        self.actions: StepSample | None = None
        self.frames = StepSample("obs", SAMPLED_FRAMES)
        self.stored_bytes: Counter[str] = Counter()
        self.decoded_bytes: Counter[str] = Counter()

    def add(self, batch: Episodes) -> None:
        if self.actions is None:
            fitting = _ACTION_BYTES // max(1, row_bytes(batch.spec.action))
            self.actions = StepSample("actions", max(1, min(SAMPLED_ACTIONS, fitting)))
        self.episodes.add(batch)
        self.actions.add(batch)
        if has_images(batch.spec.observation):
            self.frames.add(batch)
        for name, column in zip(batch.columns, batch.steps.columns, strict=True):
            for path, member in _members(name, column):
                self.decoded_bytes[path] += member.nbytes if member.null_count < len(member) else 0

    def add_footer(self, file: DataFile) -> None:
        # By position, since a leaf's dotted path cannot tell a member from a name with a dot.
        owners = [
            path
            for field in file.metadata.schema.to_arrow_schema()
            for path, member in _members(field.name, pa.nulls(0, field.type))
            for _ in range(_leaf_count(member.type))
        ]
        for group in map(file.metadata.row_group, range(file.groups)):
            for position, path in enumerate(owners):
                self.stored_bytes[path] += group.column(position).total_compressed_size


def _members(name: str, column: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    if pa.types.is_struct(column.type):
        for key, member in zip(column.type.names, column.flatten(), strict=True):
            yield from _members(f"{name}.{key}", member)
    else:
        yield name, column


def _leaf_count(kind: pa.DataType) -> int:
    return sum(_leaf_count(kind.field(child).type) for child in range(kind.num_fields)) or 1
