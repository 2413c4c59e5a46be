"""Finding the files that hold the episodes that a condition selects."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.expressions.facts import comparable_columns
from rollbeam.episodes.expressions.predicate import Where
from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.io.dataset.index import EpisodeIndex
from rollbeam.io.dataset.log import CommitLog
from rollbeam.io.dataset.scan import Scan, SelectedFile
from rollbeam.io.dataset.sorted_rows import among


def select_files(log: CommitLog, where: Where | None) -> list[SelectedFile]:
    """The files to scan. Those that their statistics rule out are not opened.

    Episodes that lie in several pieces are judged here, also from the other files that the index names.
    """
    files, schema = log.state.files, log.state.schema
    if where is None or schema is None:
        return [SelectedFile(file) for file in files]
    where.check(comparable_columns(schema))

    def partial_facts(number: int) -> pa.Table:
        batches = Scan.of(log.root, [files[number]], columns=where.columns_to_read)
        return pa.concat_tables(map(where.partial_facts, batches), promote_options="permissive")

    # An episode that lacks its beginning is in no file's statistics.
    all_partial = where.takes_headless and log.state.unfinished
    candidates = {
        number
        for number, file in enumerate(files)
        if where.may_match(file.statistics) or (all_partial and file.partial_pieces)
    }
    pieces = {number: partial_facts(number) for number in sorted(candidates) if files[number].partial_pieces}
    if pieces and any(file.partial_pieces for number, file in enumerate(files) if number not in pieces):
        # One that began in another file cannot be selected, but it can show that a column varies.
        wanted = pc.field("first_t") >= 0 if where.bare_columns else pc.field("first_t") == 0
        hashes = np.sort(np.concatenate([_hashes(facts.filter(wanted)) for facts in pieces.values()]))
        for number in np.unique(EpisodeIndex(log).partial_pieces(hashes)["unit"].to_numpy()).tolist():
            if number not in pieces:
                facts = partial_facts(number)
                pieces[number] = facts.filter(among(_hashes(facts), hashes))
    chosen = set(where.choose(list(pieces.values())))
    held = {number: chosen.intersection(facts["eps_id"].to_pylist()) for number, facts in pieces.items()}
    return [
        SelectedFile(file, where, tuple(sorted(held.get(number, ()))))
        for number, file in enumerate(files)
        if held.get(number) or (number in candidates and file.totals.episodes)
    ]


def _hashes(facts: pa.Table) -> Array:
    return hash_ids(facts["eps_id"].combine_chunks())
