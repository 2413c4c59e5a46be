import threading

import pytest

from rollbeam.errors import option, worded
from rollbeam.io.concurrency import read_ahead


@pytest.mark.parametrize("count", range(5))
def test_reading_ahead_gives_every_item_before_the_error(count):
    def items():
        yield from range(count)
        raise ValueError(option("x"))

    found = []
    with pytest.raises(ValueError, match="X"), worded(lambda name, _: name.upper()):
        found.extend(read_ahead(items()))
    assert found == list(range(count))


def test_an_abandoned_reading_closes_its_source():
    closed = threading.Event()

    def items():
        try:
            yield from range(9)
        finally:
            closed.set()

    reading = read_ahead(items())
    assert [next(reading) for _ in range(3)] == [0, 1, 2]
    del reading
    assert closed.wait(10)
