import pyarrow as pa
import pytest

import rollbeam as rb
from tests.support.datasets import episodes


@pytest.mark.parametrize("control", ["\n", "\r", "\x1b[2K", "\u2028", "\u202e"], ids=repr)
def test_text_from_data_cannot_forge_a_line(cli, tmp_path, control):
    forged = f"x{control}Error: forged"
    extras = {"site": pa.array([forged] * 2), forged: pa.array([1, 1])}
    rb.write(episodes([2], prefix=forged, extras=extras), tmp_path, tags={"tag": forged})
    for command in (["inspect", "--by=site"], ["history"], ["delete", "--where=TRUE"]):
        result = cli(*command, tmp_path)
        assert "forged" in result.out + result.err and forged not in result.out + result.err
    assert cli("inspect", tmp_path, "--by=site", "--json").json["groups"][0]["value"] == forged
