"""Describing data: a dataset from its log, anything else by reading it."""

from rollbeam.io.formats.contract import Notes
from rollbeam.io.formats.options import ReadOptions
from rollbeam.io.ledger import Ledger, Totals
from rollbeam.io.log import COMMITS, CommitLog
from rollbeam.io.records import FileRecord, LogState
from rollbeam.io.sources import SourceReader
from rollbeam.io.storage import Location


def describe_data(root: Location, options: ReadOptions, notes: Notes) -> LogState:
    """The log's state, or the state that converting the source would give, with the source's own files."""
    if (root / COMMITS).exists():
        return CommitLog(root).state
    reader, state, ledger = SourceReader((root,), options), LogState(), Ledger()
    found = reader.discover(state)
    for work in reader.plan([reader.survey(item) for item in found], state, notes):
        for batch in reader.read(work, notes):
            ledger.add(batch)
            state.schema = (state.schema or batch.schema).widened(batch.schema)
    state.totals = ledger.totals + Totals(episodes=len(ledger.fragments))
    state.partial = ledger.fragments
    entries = {entry.location.url: entry for item in found for entry in item.part.files}
    state.files = [FileRecord("", entry.size, "", Totals(), None) for entry in entries.values()]
    return state
