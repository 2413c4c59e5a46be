import pytest


@pytest.fixture(autouse=True)
def spool(tmp_path, monkeypatch):
    """Keeps every test, and the processes that it starts, away from the user's own spool."""
    monkeypatch.setenv("ROLLBEAM_SPOOL", str(tmp_path / "spool"))
    return tmp_path / "spool"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "dataset"
