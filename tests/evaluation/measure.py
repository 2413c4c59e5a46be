"""The figures in docs/evaluation.md. Run as `python -m tests.evaluation.measure coverage|speed`."""

import resource
import sys
import time

import numpy as np

from rollbeam.evaluation.evaluator import Evaluator
from rollbeam.evaluation.options import EvaluationOptions
from tests.evaluation.cases import MODEL, evaluate, logged, stay_or_leave, stay_or_leave_value

KEYS = ("is", "pdis", "wis", "wpdis", "dr", "wdr")


def coverage(datasets=500):
    print("episodes", "stay", "median ESS", "warned", *KEYS, sep=" | ")
    for count, stay in [(1000, 0.8), (200, 0.8), (30, 0.8), (200, 0.95)]:
        rng, truth = np.random.default_rng(0), stay_or_leave_value(stay)
        results = [evaluate(stay_or_leave(rng, count, stay), gamma=0.9, **MODEL) for _ in range(datasets)]
        policies = [result["policies"][0] for result in results]
        shares = [np.mean([bool(policy["warnings"]) for policy in policies])]
        for key in KEYS:
            entries = [policy["estimates"][key] for policy in policies]
            shares.append(np.mean([e["low"] is not None and e["low"] <= truth <= e["high"] for e in entries]))
        ess = np.median([policy["ess"] for policy in policies])
        print(count, stay, f"{ess:.0f}", *(f"{share:.1%}" for share in shares), sep=" | ")


def speed():
    for count, length, per_batch in [(1_000_000, 10, 10_000), (10_000, 1000, 100), (100, 100_000, 1)]:
        rng, evaluator = np.random.default_rng(0), Evaluator(EvaluationOptions.create("column:target"))
        tally, seconds, rows = evaluator.start(), 0.0, per_batch * length
        for first in range(0, count, per_batch):
            ids = [str(first + number) for number in range(per_batch)]
            batch = logged([length] * per_batch, rng.random(rows), rng.uniform(0.49, 0.51, rows), ids=ids)
            start = time.process_time()
            evaluator.add(tally, batch)
            seconds += time.process_time() - start
        start = time.process_time()
        evaluator.result(tally)
        seconds += time.process_time() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        print(f"{count:,} episodes of {length:,} steps: {seconds:.1f} CPU seconds, peak so far {peak} MB")


if __name__ == "__main__":
    {"coverage": coverage, "speed": speed}[sys.argv[1]]()
