"""How often a usable value or gain is wrong on logs made to mislead, and whether good logs are still decided.

It fails if a target is missed. The baseline revision runs on the controls too, to show what must stay usable.
"""

import json
import sys
from dataclasses import astuple

from benchmarks.evaluation.release import BASELINE, checked_out, finish, start
from tests.evaluation.scenarios import CONTROLS, GAINS, TRAPS, Outcome, outcomes
from tests.support.cli import PROJECT

MOST_WRONG, MOST_WRONG_IF_USABLE, MANY_USABLE = 0.07, 0.10, 50
LEAST_KEPT = LEAST_CALLED = 0.9


def wrong(covered):
    """In how many of its usable runs it was wrong, and whether that is within the targets."""
    usable, missed = sum(each is not None for each in covered), covered.count(False)
    is_met = missed <= MOST_WRONG * len(covered) and (
        usable < MANY_USABLE or missed <= MOST_WRONG_IF_USABLE * usable
    )
    return f"{missed} of {usable}", is_met


def trap_row(now):
    cells = [wrong([getattr(run, part) for run in now]) for part in ("value", "gain")]
    return [text for text, _ in cells], all(is_met for _, is_met in cells)


def control_row(now, before):
    stayed = [run for run, earlier in zip(now, before, strict=True) if earlier.value is not None]
    kept = [sum(getattr(run, part) is not None for run in stayed) for part in ("value", "gain")]
    cells = [*trap_row(now)[0], *(f"{count} of {len(stayed)}" for count in kept)]
    return cells, min(kept) >= LEAST_KEPT * len(stayed)


def gain_row(now):
    called = sum(run.call == run.right_sign for run in now)
    return [f"{called} of {len(now)}"], called >= LEAST_CALLED * len(now)


def main(runs=400, seed=20261231):
    tables = [
        (TRAPS, trap_row, "Log | Usable values wrong | Usable gains wrong"),
        (
            CONTROLS,
            control_row,
            "Control | Usable values wrong | Usable gains wrong | Values kept | Gains kept",
        ),
        (GAINS, gain_row, "A gain of four standard errors | Called"),
    ]
    missed = []
    with checked_out(BASELINE) as baseline:
        for scenarios, row, heading in tables:
            print(f"\n{heading}")
            for name in scenarios:
                sides = [
                    start(package, "-m", __spec__.name, "run", name, runs, seed)
                    for package in ([PROJECT, baseline] if scenarios is CONTROLS else [PROJECT])
                ]
                cells, is_met = row(*([Outcome(*run) for run in finish(side)[0]] for side in sides))
                print(name, *cells, *["MISSED"] * (not is_met), sep=" | ", flush=True)
                missed += [name] * (not is_met)
    if missed:
        raise SystemExit(f"Targets missed: {'; '.join(missed)}.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["run"]:
        print(json.dumps([astuple(each) for each in outcomes(sys.argv[2], *map(int, sys.argv[3:]))]))
    else:
        main(*map(int, sys.argv[1:]))
