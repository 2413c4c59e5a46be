"""The examples of selecting, mixing and loading, against answers worked out from the files themselves."""

import contextlib
import csv
import importlib
import io
import math
import re
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import gymnasium as gym
import pytest

from rollbeam.cli.main import run
from tests.e2e.test_examples import example
from tests.support.cli import PROJECT, stored_rows

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def number(label, shown):
    return float(re.search(rf"{label} +(-?[\d,.]+)", shown)[1].replace(",", ""))


def logged_episodes(logs):
    episodes = {}
    for path in sorted(logs.rglob("*.csv")):
        for row in csv.DictReader(path.read_text().splitlines()):
            episodes.setdefault(row["episode"], []).append(row | {"file": path})
    return list(episodes.values())


def importance_sampling(episodes):
    """The candidate's ordinary and weighted estimates."""
    weights = [
        math.prod([0.2, 0.8][int(row["action"])] / float(row["propensity"]) for row in rows)
        for rows in episodes
    ]
    returns = [sum(int(row["reward"]) for row in rows) for rows in episodes]
    total = sum(weight * value for weight, value in zip(weights, returns, strict=True))
    return total / len(episodes), total / sum(weights)


def test_last_week_is_evaluated_alone(tmp_path):
    shown = example("last_week.py", tmp_path)
    logged = logged_episodes(tmp_path / "logs")
    cutoff = datetime.now(UTC) - timedelta(days=7)
    recent = [rows for rows in logged if datetime.fromisoformat(rows[0]["timestamp"]) >= cutoff]
    assert any(rows[0]["file"] != rows[-1]["file"] for rows in recent)

    assert number("Wrote", shown) == len(logged) == 4 * len(recent)
    assert (number("Episodes:", shown), number("Steps:", shown)) == (len(recent), sum(map(len, recent)))
    estimates = number("\nIS", shown), number("\nWIS", shown)
    assert estimates == pytest.approx(importance_sampling(recent), abs=1e-4)
    low, high = map(float, re.search(r"WPDIS +[\d.]+ +([\d.]+) to ([\d.]+)", shown).groups())
    assert max(importance_sampling(logged)) < low < 3 * (0.2 * 0.5 + 0.8 * 0.8) < high


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Its four commands run in this process, to import Beam once. The d3rlpy test runs it as a script."""

    def run_here(command, cwd, check):
        with contextlib.chdir(cwd):
            assert run(command[command.index("rollbeam") + 1 :]) == 0

    folder = tmp_path_factory.mktemp("mixed")
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as shown:
        patch.syspath_prepend(PROJECT / "examples")
        mixture = importlib.import_module("mixture")
        patch.setattr(mixture, "subprocess", SimpleNamespace(run=run_here))
        mixture.main(folder)
    return folder, shown.getvalue()


@pytest.fixture
def train_torch(monkeypatch):
    # On the path, since spawned workers import it by name.
    monkeypatch.syspath_prepend(PROJECT / "examples")
    return importlib.import_module("train_torch")


def test_the_mixture_holds_both_recordings_and_shows_each(mixed):
    folder, shown = mixed
    mixture, mean_returns = stored_rows(folder / "mixture").to_pandas(), {}
    for skill in ("medium", "expert"):
        recorded = stored_rows(folder / skill).to_pandas()
        assert mixture[mixture.skill == skill].reset_index(drop=True)[recorded.columns].equals(recorded)
        returns = recorded.groupby("eps_id").rewards.sum()
        mean_returns[skill] = returns.mean()
        line = re.search(rf"^ +{skill} +(.+)$", shown, re.MULTILINE)[1]
        figures = [float(word) for word in line.replace(",", "").split()]
        assert figures == pytest.approx([len(returns), len(recorded), returns.mean()], abs=0.01)
    assert not mixture.duplicated(["eps_id", "t"]).any()
    assert 50 < mean_returns["medium"] < 250 and mean_returns["expert"] > 475


def random_return(episodes=100):
    env, steps = gym.make("CartPole-v1"), 0
    env.action_space.seed(0)
    for seed in range(episodes):
        env.reset(seed=seed)
        steps += 1
        while not any(env.step(env.action_space.sample())[2:4]):
            steps += 1
    return steps / episodes


def test_the_cloned_policy_beats_random(mixed, train_torch, capsys):
    train_torch.main(mixed[0] / "mixture")
    assert number("Mean return:", capsys.readouterr().out) > 10 * random_return()


def test_td3_bc_beats_the_policy_that_it_learns_from(tmp_path, train_torch, capsys):
    importlib.import_module("train_td3_bc").main(tmp_path)
    shown = capsys.readouterr().out
    assert number("Learned return:", shown) > max(-300, number("Logged return:", shown) + 200)


def test_cloning_from_windows_of_images_catches_the_ball(tmp_path, train_torch, capsys):
    importlib.import_module("train_images").main(tmp_path)
    assert number("Share caught:", capsys.readouterr().out) > 0.95
