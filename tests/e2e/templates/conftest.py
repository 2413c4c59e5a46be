import sys

import pytest

from tests.e2e.templates.corridor_lab import write_modules


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """The working folder, with the user's modules in it."""
    folder = tmp_path / "work"
    write_modules(folder)
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("LAB_NOTES", str(tmp_path))
    yield folder
    for name in ("corridor", "lab", "lab.policy", "lab_maths"):
        sys.modules.pop(name, None)
