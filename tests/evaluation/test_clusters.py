from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from rollbeam.errors import DataError, UsageError
from tests.evaluation import scenarios
from tests.evaluation.cases import evaluate, logged, numbers


def copies(column, name="user_id", **options):
    """Each of 400 users has nine episodes that are all the same."""
    rewards = np.repeat(np.random.default_rng(0).normal(size=400), 9)
    return evaluate(logged([1] * 3600, rewards, 0.5).with_column(name, column), **options)


def width(entry):
    return entry["high"] - entry["low"]


USERS = np.repeat(np.arange(400), 9)


def test_copies_of_an_episode_count_once():
    clustered, plain = copies(pa.array(USERS)), copies(pa.array(USERS), cluster="none")
    assert width(clustered["ranking"][0]) == pytest.approx(3.92 / 20, rel=0.1)
    assert width(plain["ranking"][0]) == pytest.approx(3.92 / 60, rel=0.1)
    assert numbers(clustered["behaviour"]) == pytest.approx(numbers(clustered["ranking"][0]))
    assert "student_t" not in clustered["behaviour"] and "student_t" in plain["behaviour"]
    assert (clustered["cluster"], plain["cluster"]) == ({"column": "user_id", "clusters": 400}, None)
    assert 'cluster="none"' in clustered["warnings"][0] and not plain["warnings"]


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("Patient ID", pa.array(USERS).cast(pa.string())),
        ("username", pa.array(USERS)),
        ("customerId", pa.array(USERS * 1.0)),
        ("hashed_user_id", pa.array(USERS).cast(pa.string()).dictionary_encode()),
        ("uid", pa.array(USERS).cast(pa.string()).cast(pa.large_binary())),
        ("user", pa.StructArray.from_arrays([pa.array(USERS), pa.array(USERS % 2)], ["id", "age"])),
    ],
)
def test_a_user_is_known_by_any_usual_name_and_type(name, column):
    assert copies(column, name)["behaviour"] == copies(pa.array(USERS))["behaviour"]


@pytest.mark.parametrize("name", ["user_age", "device", "user_feature_0", "item_id"])
def test_other_columns_count_only_when_chosen(name):
    assert copies(pa.array(USERS), name)["cluster"] is None
    assert copies(pa.array(USERS), name, cluster=name)["cluster"] == {"column": name, "clusters": 400}


def test_users_who_do_not_repeat_or_are_unknown_are_alone():
    assert copies(pa.array(np.arange(3600)))["cluster"] is None
    half = pa.array(
        np.where(USERS % 4 == 1, np.resize(["", "Anonymous", "-1"], 3600), USERS.astype(str)),
        mask=USERS % 4 == 3,
    )
    assert copies(half)["cluster"]["clusters"] == 200 + 1800


@pytest.mark.parametrize("users", [USERS % 8, np.minimum(USERS, 200), 0 * USERS])
def test_few_or_very_uneven_clusters_are_rough(users):
    verdict = copies(pa.array(users))["ranking"][0]["verdict"]
    assert verdict["status"] == "rough" and "effective clusters" in verdict["reason"]


def test_days_can_be_the_clusters():
    result = scenarios.day_effects(np.random.default_rng(0)).result(cluster="date")
    assert result["cluster"] == {"column": "date", "clusters": 28}


def test_a_session_column_is_rough_until_the_user_chooses():
    case = scenarios.ignored_sessions(np.random.default_rng(0))
    assert "'session_id' repeats" in case.result()["ranking"][0]["verdict"]["reason"]
    for choice in ("session_id", "none"):
        assert case.result(cluster=choice)["ranking"][0]["status"] == "usable"
    single = case.episodes.with_column("session_id", pa.array(np.arange(case.episodes.num_steps)))
    assert replace(case, episodes=single).result()["ranking"][0]["status"] == "usable"


def test_the_command_reads_the_column_from_a_table_and_from_a_dataset(cli, tmp_path):
    rows = "".join(f"{n // 4},{n // 8},{n % 2},0.5,{n % 3}\n" for n in range(400))
    (tmp_path / "log.csv").write_text(f"Customer ID,shop,action,propensity,reward\n{rows}")
    (tmp_path / "p.json").write_text('{"probs": [0.4, 0.6]}')
    assert cli("convert", tmp_path / "log.csv", tmp_path / "data").status == 0
    for source in ("log.csv", "data"):
        command = "evaluate", tmp_path / source, "--policy", tmp_path / "p.json", "--json"
        assert cli(*command).json["cluster"] == {"column": "Customer ID", "clusters": 100}
        assert cli(*command, "--cluster", "shop", "--where", "hash >= 0").json["cluster"]["clusters"] == 50


def test_a_column_that_is_not_there_is_refused():
    with pytest.raises(DataError, match='cluster="shop": no such column'):
        copies(pa.array(USERS), cluster="shop")
    with pytest.raises(UsageError, match="Give a column's name, or none"):
        copies(pa.array(USERS), cluster="")


def discounts(seed, fatigue=0.0, churn=0.0):
    """A discount pays at once. It lowers its user's later rewards by `fatigue`, or ends their visits."""
    rng = np.random.default_rng(seed)
    offers = rng.integers(0, 2, (2000, 3))
    earlier = offers.cumsum(axis=1) - offers
    rewards = rng.normal(3 + rng.normal(size=(2000, 1)) + 0.5 * offers - fatigue * earlier)
    leaves = offers * (rng.random(offers.shape) < churn)
    kept = leaves.cumsum(axis=1) == leaves
    offers, users = offers[kept], np.nonzero(kept)[0]
    episodes = scenarios.rows_of(
        rng, 0 * offers, offers, np.full(len(users), 0.5), rewards[kept], user_id=users
    )
    target = pa.array(np.where(offers, 0.9, 0.1))
    return evaluate(episodes.with_column("p", target), "prob:p")["ranking"][0]["gain"]


@pytest.mark.parametrize("effect", [{"fatigue": 1.0}, {"churn": 0.5}])
def test_a_gain_is_rough_if_actions_change_their_users_later_rows(effect):
    """In truth the candidate is worse, but row by row it gains."""
    for gain in (discounts(seed, **effect) for seed in range(5)):
        assert gain["low"] > 0 and gain["verdict"]["status"] == "rough"
        assert '"eps_id": "user_id"' in gain["verdict"]["reason"]


def test_users_who_merely_differ_are_not_taken_for_that():
    assert {discounts(seed)["verdict"]["status"] for seed in range(20)} == {"usable"}
