import re
import subprocess
import sys

from tests.support.cli import PROJECT


def example(name, *arguments):
    done = subprocess.run(
        [sys.executable, PROJECT / "examples" / name, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_demos_intervals_hold_the_real_return_and_not_the_logged_one(tmp_path):
    shown = example("demo.py", tmp_path)
    logged, real = map(float, re.findall(r"real return +([\d.]+)", shown))
    intervals = [tuple(map(float, pair)) for pair in re.findall(r"\(([\d.]+) to ([\d.]+)\)", shown)]
    assert len(intervals) == 4 and all(logged < low < real < high for low, high in intervals), shown
    assert re.search(r"candidate .* usable\n.*timid .* usable\n.*greedy +the data cannot answer", shown)
    for name in ("evaluation.html", "dataset.html"):
        assert str(tmp_path / name) in shown.splitlines()[-2] + shown.splitlines()[-1]
        assert "<img" in (tmp_path / name).read_text()


def test_pipeline(tmp_path):
    shown = example("pipeline.py", tmp_path)
    assert "WPDIS estimate: " in shown and "Episodes: 1000" in shown and "(256, 4)" in shown
