import random

import numpy as np

from rollbeam.transforms.streaming.bundling import LargeBag


class UnorderedBag(list):
    add = list.append

    def read(self):
        return random.Random(0).sample(self, len(self))


def test_no_state_value_passes_dataflows_limit():
    values = [np.arange(12_000_000), np.arange(3)]  # 96 MB, like the sums of long episodes.
    bag = UnorderedBag()
    for value in values:
        LargeBag(bag).add(value)
    assert max(map(len, bag)) < 80 << 20
    assert all(map(np.array_equal, sorted(LargeBag(bag).read(), key=len), values[::-1]))
