import pytest

from docs.tools.reference import DOCS, pages


@pytest.mark.parametrize("name", ["commands.md", "functions.md"])
def test_the_reference_is_what_the_code_says(name):
    assert (DOCS / name).read_text() == pages()[name], "Run `make reference`."
