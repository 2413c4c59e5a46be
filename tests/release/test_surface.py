from pathlib import Path

from tests.release.surface import lines


def test_the_public_interface_is_the_promised_one():
    promised, found = set(Path(__file__).with_name("surface.txt").read_text().splitlines()), set(lines())
    assert not promised - found, "Programs rely on these. Restore them; never remove a line from surface.txt."
    assert not found - promised, (
        "These are new. If they are to be promised for good, add them to surface.txt."
    )
