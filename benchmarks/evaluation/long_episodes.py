"""How often long episodes get a usable answer, and how often that holds the truth.

It fails if a target is missed. Arguments: the runs, the seed, and the groups to run.
"""

import sys
import zlib

import numpy as np

from tests.evaluation.long_scenarios import CONTINUOUS, DISCOUNTED, INVENTORY, LONG_TRAPS, UNTUNED, VARIED
from tests.evaluation.scenarios import outcome

MOST_WRONG = 0.07
# The logs, their share of the runs, the options, and the least shares that are usable and of those right.
GROUPS = {
    "inventory": (INVENTORY, 1, {}, 0.9, 0.92),
    "discounts": (DISCOUNTED, 1, {}, 0.8, 0.92),
    "discounts, by weights alone": (DISCOUNTED, 1, {"estimators": "wpdis"}, 0.8, 0.92),
    "continuous": (CONTINUOUS, 0.5, {}, 0.8, 0.9),
    "varied": (VARIED, 1, {}, 0.25, 0.9),
    "untuned": (UNTUNED, 0.5, {}, 0.8, 0.92),
    "traps": (LONG_TRAPS, 0.25, {}, 0.0, 0.0),
}


def main(runs=200, seed=20270101, *groups):
    print("Log | Runs | Usable | Of those, hold the truth | Usable gains | Of those, hold the truth")
    missed = []
    for group in groups or GROUPS:
        scenarios, share, options, least_usable, least_right = GROUPS[group]
        print(f"\n{group}")
        for name, scenario in scenarios.items():
            streams = ([int(seed), zlib.crc32(name.encode()), n] for n in range(round(int(runs) * share)))
            found = [outcome(scenario(np.random.default_rng(each)), **options) for each in streams]
            values, gains = (
                [each for run in found if (each := getattr(run, part)) is not None]
                for part in ("value", "gain")
            )
            is_met = len(values) >= least_usable * len(found) and sum(values) >= least_right * len(values)
            is_met &= bool(least_right) or values.count(False) <= MOST_WRONG * len(found)
            cells = len(found), len(values), sum(values), len(gains), sum(gains)
            print(name, *cells, *["MISSED"] * (not is_met), sep=" | ", flush=True)
            missed += [name] * (not is_met)
    if missed:
        raise SystemExit(f"Targets missed: {'; '.join(missed)}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
