import pytest


@pytest.fixture
def count(store, record_property):
    """Counts a schedule that passed, and whether its fault struck, for the table after the run."""
    return lambda kind, struck=True: record_property("schedule", [kind, bool(store.proxy), bool(struck)])
