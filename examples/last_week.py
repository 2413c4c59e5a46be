"""Convert four weeks of hourly logs, then evaluate a candidate on the last week alone.

A customer is shown offer 0 or offer 1 three times, 20 minutes apart, so most episodes cross files.
Offer 1 used to sell one time in five. For the last week it has sold four times in five.

Usage: python examples/last_week.py FOLDER
"""

import csv
import json
import random
import shlex
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

COLUMNS = ["timestamp", "episode", "step", "state", "action", "propensity", "reward", "terminated"]


def logged_steps(rng):
    now = datetime.now(UTC).replace(microsecond=0)
    for days_ago in range(28):
        opening = now - timedelta(days=days_ago, hours=12)
        sells = [0.5, 0.8 if days_ago < 7 else 0.2]
        for customer in range(100):
            episode, sales = f"{opening:%Y%m%d}-{customer}", 0
            for step in range(3):
                time = opening + timedelta(minutes=customer + 20 * step)
                offer = int(rng.random() < 0.6)
                sold = int(rng.random() < sells[offer])
                yield [time, episode, step, sales, offer, [0.4, 0.6][offer], sold, step == 2]
                sales += sold


def write_logs(logs):
    """Stands in for your service, which writes logs/2026-01-31/13.csv and so on."""
    hours = {}
    for row in sorted(logged_steps(random.Random(0))):
        hours.setdefault(logs / f"{row[0]:%Y-%m-%d/%H}.csv", []).append(row)
    for path, rows in hours.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([COLUMNS, *rows])


def main(folder):
    def rollbeam(line):
        print("$ rollbeam", line, flush=True)
        subprocess.run([sys.executable, "-m", "rollbeam", *shlex.split(line)], cwd=folder, check=True)

    write_logs(folder / "logs")
    # Its true return was 3 x (0.2 x 0.5 + 0.8 x 0.2) = 0.78, and is now 3 x (0.2 x 0.5 + 0.8 x 0.8) = 2.22.
    (folder / "candidate.json").write_text(json.dumps({"probs": [[0.2, 0.8]] * 3}))

    rollbeam("convert logs dataset")
    rollbeam("evaluate dataset --policy candidate.json --where 'start_time >= now() - INTERVAL 7 DAY'")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
