"""Our own datasets as a source: through the commit log, or as loose files."""

import contextlib
from collections.abc import Iterator, Sequence

from rollbeam.episodes.batch import Episodes
from rollbeam.io.dataset import open_committed, open_log
from rollbeam.io.formats.contract import (
    Format,
    History,
    Notes,
    Part,
    Source,
    Survey,
    Task,
    content_hash,
    open_source,
)
from rollbeam.io.formats.parquet_files import first_schema, open_parquet, parquet_files
from rollbeam.io.log import COMMITS, DATA
from rollbeam.io.parquet import FOOTER_KEY, DataFile
from rollbeam.io.storage import Entry

_TASK_STEPS = 1_000_000
_TASK_BYTES = 32 << 20


class Transitions(Format):
    """A part is one file. In a dataset, its detail is the root, the file's record and the schema."""

    name = "transitions"

    def recognises(self, source: Source) -> bool:
        if (source.root / COMMITS).exists():
            return True
        schema = first_schema(source)
        return schema is not None and FOOTER_KEY in (schema.metadata or {})

    def parts(self, source: Source) -> list[Part]:
        if not (source.root / COMMITS).exists():
            return [Part((entry,)) for entry in parquet_files(source)]
        state = open_log(source.root).state
        return [
            Part(
                (Entry(source.root / DATA / file.name, file.bytes, file.sha256, 0.0),),
                (source.root, file, state.schema),
            )
            for file in state.files
        ]

    def survey(self, part: Part) -> Survey:
        if part.detail is not None:
            return Survey(part, part.detail[1].sha256, part.detail[1].totals.steps)
        with open_parquet(part.location), self._open(part) as data:
            return Survey(part, content_hash(part.files), data.metadata.num_rows)

    def plan(self, surveys: Sequence[Survey], history: History, notes: Notes) -> Iterator[Task]:
        for survey in surveys:
            if not survey.converted:
                shares = 1 + max(survey.detail // _TASK_STEPS, survey.part.files[0].size // _TASK_BYTES)
                for share in range(shares):
                    steps = (survey.detail + share) // shares
                    yield Task((survey.part.key,), steps, (survey.part, share, shares))

    def read(self, task: Task, notes: Notes) -> Iterator[Episodes]:
        part, share, shares = task.detail
        with self._open(part) as data:
            schema = (data.schema if part.detail is None else part.detail[2]).select(self.options.columns)
            groups = len(data.group_rows)
            for group in range(groups * share // shares, groups * (share + 1) // shares):
                yield data.read(group, self.options.columns).conformed(schema)

    @contextlib.contextmanager
    def _open(self, part: Part) -> Iterator[DataFile]:
        if part.detail is None:
            with open_source(part.location) as opened:
                yield DataFile(opened, part.location)
        else:
            with open_committed(*part.detail[:2]) as data:
                yield data
