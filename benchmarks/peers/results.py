"""The stored figures: a JSON file for each part, with samples by case and contender."""

import json
import statistics
from dataclasses import dataclass
from pathlib import Path

from benchmarks.peers.meter import Sample

Case = dict[str, list[Sample]]


@dataclass(frozen=True)
class Results:
    folder: Path

    def of(self, part: str) -> dict[str, Case]:
        path = self.folder / f"{part}.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def replace(self, part: str, case: str, side: str, samples: Case) -> None:
        cases = self.of(part)
        kept = {name: old for name, old in cases.get(case, {}).items() if name.partition("/")[0] != side}
        cases[case] = kept | samples
        (self.folder / f"{part}.json").write_text(json.dumps(cases, indent=1))


def figures(samples: list[Sample], key: str) -> list[float]:
    """`rate` is rows a second and `cpu_rate` rows a CPU second. Other keys are the samples' own."""
    if divisor := {"rate": "seconds", "cpu_rate": "cpu"}.get(key):
        return [sample["rows"] / sample[divisor] for sample in samples]
    return [sample[key] for sample in samples]


def median(samples: list[Sample], key: str) -> float:
    return statistics.median(figures(samples, key))
