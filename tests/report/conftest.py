import pytest

from tests.report.reading import Page
from tests.support.datasets import write


@pytest.fixture
def report(cli, tmp_path):
    """The page for a path, or for batches written as a dataset. The JSON must not change."""

    def make(data, *arguments, **options):
        if isinstance(data, list):
            write(tmp_path / "data", data, **options)
            data = tmp_path / "data"
        target = tmp_path / "new" / "report.html"
        found = cli("inspect", data, *arguments, "--report", target, "--json").json
        assert found == cli("inspect", data, *arguments, "--json").json | {"report": str(target)}
        return Page(target.read_bytes())

    return make
