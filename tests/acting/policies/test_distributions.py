import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from rollbeam.acting.env_loop import PolicyFailure
from rollbeam.acting.policies.distributions import log_softmax
from rollbeam.acting.policies.scoring import score_actions
from rollbeam.episodes.nests import leaves, map_nest
from tests.support.policies import act, actor_of, constant, load, logs

ROWS = 20_000
BOX = spaces.Box(np.float32([-2, 0]), np.float32([2, 1]))


def assert_frequencies_match(decision):
    """Every action comes up as often as its log-probability says, and those seen are all there are."""
    rows = np.column_stack([leaf.reshape(ROWS, -1) for leaf in leaves(decision.actions)])
    _, first, counts = np.unique(rows, axis=0, return_index=True, return_counts=True)
    probs = np.exp(decision.outputs["action_logp"][first])
    assert probs.sum() == pytest.approx(1)
    assert stats.chisquare(counts, probs * ROWS).pvalue > 1e-3


@pytest.mark.parametrize(
    ("space", "spec"),
    [
        (spaces.Discrete(4, start=-2), constant(logits=[1.0, -np.inf, 0.0, -1.0])),
        (spaces.Discrete(3), constant(probs=[0.25, 0.0, 0.75])),
        (spaces.Discrete(3), constant("epsilon=0.3", q_values=[1.0, 5.0, 2.0])),
        (spaces.MultiDiscrete([2, 3], start=[5, -1]), constant(logits=[0.0, 1.0, 0.5, 0.0, -0.5])),
        (spaces.MultiBinary(3), constant(logits=[0.7, -np.inf, -1.0])),
        (spaces.MultiBinary([1, 2]), constant(probs=[0.2, 1.0])),
        (spaces.Tuple([spaces.MultiBinary(1), spaces.Discrete(2)]), constant(logits=[1.0, 0.0, 0.4])),
        (spaces.Discrete(5, start=3), "random"),
        (spaces.MultiDiscrete([[2], [3]], start=[[1], [-4]]), "random"),
        (spaces.Box(np.array([0, 253]), np.array([1, 255]), dtype=np.uint8), "random"),
        (spaces.Dict(a=spaces.Box(0, 1, (2,), bool), b=spaces.MultiBinary(2)), "random"),
    ],
)
def test_discrete_actions_come_as_often_as_their_log_probability_says(space, spec):
    policy = load(spec, space)
    decision = act(policy, slots=ROWS)
    assert_frequencies_match(decision)
    np.testing.assert_allclose(score_actions(policy, logs(policy, decision)), decision.outputs["action_logp"])


def test_a_nest_has_the_log_probability_that_scipy_gives():
    space = spaces.Dict(
        [("move", BOX), ("pick", spaces.MultiDiscrete([2, 3])), ("bits", spaces.MultiBinary(2))]
    )
    inputs = np.random.default_rng(1).normal(size=(200, 11)).astype(np.float32)
    policy = load(lambda: lambda obs: {"action_dist_inputs": inputs}, space)
    actions, outputs = act(policy, slots=200)
    raw, x, rows = outputs["raw_actions"], inputs.astype(float), np.arange(200)
    expected = (
        stats.norm.logpdf(raw["move"], x[:, :2], np.exp(x[:, 2:4])).sum(axis=1)
        + special.log_softmax(x[:, 4:6], axis=1)[rows, actions["pick"][:, 0]]
        + special.log_softmax(x[:, 6:9], axis=1)[rows, actions["pick"][:, 1]]
        + stats.bernoulli.logpmf(actions["bits"], special.expit(x[:, 9:])).sum(axis=1)
    )
    np.testing.assert_allclose(outputs["action_logp"], expected, rtol=1e-12)
    np.testing.assert_array_equal(outputs["action_dist_inputs"], inputs, strict=True)
    np.testing.assert_array_equal(actions["move"], np.clip(raw["move"], BOX.low, BOX.high), strict=True)
    np.testing.assert_array_equal(raw["pick"], actions["pick"])


@pytest.mark.parametrize(
    ("bounds", "transform"),
    [
        ("clip", lambda raw: np.clip(raw, [-2, 0], [2, 1])),
        ("squash", lambda raw: [-2, 0] + (np.tanh(raw) + 1) / 2 * [4, 1]),
        ("rescale", lambda raw: [-2, 0] + (np.clip(raw, -1, 1) + 1) / 2 * [4, 1]),
    ],
)
def test_gaussian_samples_are_normal_and_brought_inside_the_bounds(bounds, transform):
    policy = load(constant(f"bounds={bounds}", mean=[0.5, -0.25], std=[2.0, 0.5]), BOX)
    actions, outputs = act(policy, slots=2000)
    assert stats.kstest(((outputs["raw_actions"] - [0.5, -0.25]) / [2, 0.5]).ravel(), "norm").pvalue > 1e-3
    np.testing.assert_allclose(actions, transform(outputs["raw_actions"].astype(float)), atol=1e-6)
    actions, outputs = act(policy, slots=1, deterministic=True)
    np.testing.assert_allclose(actions[0], transform(np.array([0.5, -0.25])), atol=1e-6)
    assert "action_logp" not in outputs


def test_random_reals_follow_the_density_on_record():
    space = spaces.Box(
        np.array([-1, 2, -np.inf, -np.inf, 7]), np.array([3, np.inf, 1, np.inf, 7]), dtype=float
    )
    actions, outputs = act(load("random", space), slots=2000)
    laws = [stats.uniform(-1, 4), stats.expon(2), stats.expon(-1), stats.norm()]
    columns = (actions[:, :4] * [1, 1, -1, 1]).T
    assert all(stats.kstest(column, law.cdf).pvalue > 1e-3 for column, law in zip(columns, laws, strict=True))
    expected = sum(law.logpdf(column) for column, law in zip(columns, laws, strict=True))
    np.testing.assert_allclose(outputs["action_logp"], expected)
    assert (actions[:, 4] == 7).all()
    assert list(outputs) == ["action_logp"]


def test_random_text_comes_as_often_as_its_log_probability_says():
    decision = act(load("random", spaces.Text(2, min_length=0, charset="aé\0")), slots=ROWS)
    codes = np.unique(decision.actions, return_inverse=True)[1]
    assert_frequencies_match(decision._replace(actions=codes))


LEAVES = st.sampled_from(
    [
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3]], dtype=np.int8),
        spaces.MultiBinary([2, 2]),
        spaces.Text(4),
        spaces.Box(-1, 1, (), np.float16),
        spaces.Box(-np.inf, np.inf, (2,), np.int64),
        spaces.Box(0, 2**64 - 1, (1,), np.uint64),
        spaces.Box(0, 1, (2, 1), bool),
        spaces.Box(0, np.inf, (2,), np.float32),
        spaces.Box(np.finfo(float).min, np.finfo(float).max, (2,), float),
    ]
)
SPACES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("abc"), inner, min_size=1).map(spaces.Dict)
    ),
    max_leaves=5,
)


@settings(max_examples=60)
@given(SPACES, st.integers(1, 4))
def test_random_stays_in_any_space_and_scores_itself(space, slots):
    policy = load("random", space)
    actor = actor_of(policy, slots)
    actor.act(None)
    decision = actor.act(None)
    for slot in range(slots):
        action = map_nest(
            lambda leaf, s=slot: leaf[s] if leaf.dtype == object else leaf[s, ...], decision.actions
        )
        assert space.contains(action)
    assert np.isfinite(decision.outputs["action_logp"]).all()
    np.testing.assert_allclose(score_actions(policy, logs(policy, decision)), decision.outputs["action_logp"])


@pytest.mark.parametrize(
    ("space", "name", "good", "bad", "message"),
    [
        (spaces.Discrete(2), "logits", [0, 0], [np.nan, 0], "NaN"),
        (spaces.Discrete(2), "q_values", [0, 0], [np.inf, 0], "infinity"),
        (spaces.Discrete(2), "logits", [0, 0], [-np.inf, -3e38], "masked"),
        (spaces.MultiDiscrete([1, 2]), "logits", [0, 0, 0], [-np.inf, 0, 0], "masked"),
        (spaces.Discrete(2), "probs", [1, 0], [0.5, 0.4], "sum of 1"),
        (spaces.Discrete(2), "probs", [1, 0], [1, -0.5], "sum of 1"),
        (spaces.MultiBinary(1), "probs", [1], [1.5], "between 0 and 1"),
        (spaces.Box(-1, 1), "gaussian", [0, 0], [0, 900], "log_std"),
        (spaces.Discrete(2), "actions", [1], [2], "outside Discrete"),
        (spaces.Discrete(2), "actions", [1], [0.5], "outside Discrete"),
        (spaces.Box(1, 2), "actions", [1], [2.5], "bounds=clip"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_bad_row_fails_only_if_its_slot_is_active(space, name, good, bad, message):
    policy = load(lambda: lambda obs: {name: np.array([good, bad, good], float)}, space)
    with pytest.raises(PolicyFailure, match=message) as failure:
        act(policy, slots=3)
    assert failure.value.slot == 1
    assert all(map(space.contains, act(policy, slots=3, active=np.array([True, False, True])).actions))


@pytest.mark.parametrize("width", range(1, 11))
def test_a_rows_log_probabilities_do_not_depend_on_the_size_of_its_batch(width):
    logits = np.random.default_rng(width).normal(0, 5, (300, width))
    logits[::7, 1::2] = -np.inf
    together = log_softmax(logits)
    assert together.tobytes() == np.concatenate([log_softmax(row[None]) for row in logits]).tobytes()
    np.testing.assert_allclose(together, special.log_softmax(logits, axis=1), atol=1e-12)
