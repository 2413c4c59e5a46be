import itertools

import pytest

from tests.support.datasets import write


@pytest.fixture
def export(cli, tmp_path):
    """`export(batches, to, *options)` converts a dataset of them. Gives the result and the path."""
    numbers = itertools.count()

    def run(source, to, *options, name=None):
        number = next(numbers)
        if isinstance(source, list):
            write(tmp_path / f"source-{number}", source)
            source = tmp_path / f"source-{number}"
        path = tmp_path / (name or f"export-v{number}")
        return cli("convert", source, path, "--to", to, "--json", *options), path

    return run
