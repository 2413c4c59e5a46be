"""The learner in one process: its loss, and its ONNX policies against its own numbers."""

import math

import numpy as np
import onnx
import pytest
import torch
from torch import distributions

from rollbeam.acting.env_loop import Actor, Endless, EnvironmentLoop, open_stepper
from rollbeam.acting.environments import EnvMaker
from rollbeam.acting.policies.spec import PolicySpec
from rollbeam.episodes.gym_spaces import from_gymnasium
from rollbeam.episodes.step_buffer import StepBuffer
from rollbeam.io.storage.location import Location
from rollbeam.learning import checkpoints
from rollbeam.learning.impact import FragmentReader, Learner, surrogate
from rollbeam.learning.networks import ActionDistribution, ActionLayout
from rollbeam.learning.settings import Settings
from tests.learning.envs import SPACES, Noise, Ticks


@pytest.fixture(autouse=True)
def _one_thread():
    torch.set_num_threads(1)


def learner_for(maker, seed=0, **texts):
    return Learner(maker.inspect().spec, Settings().changed({"hidden": "8", **texts}), seed)


def play(maker, learner, path, rows=24):
    """Batches from the learner's present policy, loaded from a file as `record` loads it."""
    env = maker.inspect()
    path.write_bytes(learner.model())
    policy = PolicySpec.parse(path).load(env.spec.observation, env.spec.action)
    stepper, actor = (
        open_stepper(maker, env, 3, 0, infos=False),
        Actor(policy, 3, np.random.default_rng(0), False),
    )
    reader = FragmentReader(learner.features, learner.actions)
    for played in EnvironmentLoop(env, {}, stepper, actor, StepBuffer(env.spec, 3, "e"), Endless(3)).batches(
        rows
    ):
        yield played, reader.fragment(played)


@pytest.mark.parametrize(
    ("policy", "worker", "target", "advantage", "expected"),
    [
        (0.55, 0.4, 0.5, 2, 2.2),  # The ratio is policy / target = 1.1.
        (0.8, 0.4, 0.5, 2, 2.6),  # 1.6 is clipped to 1.3.
        (0.8, 0.4, 0.5, -2, -3.2),  # A loss is never clipped.
        (0.2, 0.4, 0.5, -2, -1.4),  # 0.4 is clipped to 0.7.
        (0.2, 0.8, 0.1, 2, 1.0),  # worker / target = 8 is cut to 2, so the ratio is 2 * 0.2 / 0.8.
    ],
)
def test_the_surrogate(policy, worker, target, advantage, expected):
    logps = (torch.tensor(math.log(p)) for p in (policy, worker, target))
    assert surrogate(*logps, torch.tensor(advantage), 0.3).item() == pytest.approx(expected)


def test_distributions_agree_with_torchs_own():
    from gymnasium import spaces

    space = spaces.Tuple([spaces.Discrete(3, start=5), spaces.Box(-1, 1, (2,)), spaces.MultiBinary(2)])
    layout, generator = ActionLayout(from_gymnasium(space, "test")), torch.Generator().manual_seed(0)
    first, second = torch.randn(2, 6, 9, generator=generator)

    def parts(p):
        return (
            distributions.Categorical(logits=p[:, :3]),
            distributions.Independent(distributions.Normal(p[:, 3:5], p[:, 5:7].exp()), 1),
            distributions.Independent(distributions.Bernoulli(logits=p[:, 7:]), 1),
        )

    choice, numbers, bits = samples = [part.sample() for part in parts(first)]
    ours = ActionDistribution(layout, first)
    logp = ours.log_prob(layout.flatten((choice.numpy() + 5, numbers.numpy(), bits.numpy())))
    torch.testing.assert_close(logp, sum(p.log_prob(s) for p, s in zip(parts(first), samples, strict=True)))
    torch.testing.assert_close(ours.entropy(), sum(part.entropy() for part in parts(first)))
    kl = sum(map(distributions.kl_divergence, parts(first), parts(second)))
    torch.testing.assert_close(ours.kl(ActionDistribution(layout, second)), kl)


@pytest.mark.parametrize("lstm", ["false", "true"])
@pytest.mark.parametrize("kind", sorted(SPACES.keys() - {"text"}))
def test_a_checkpoint_gives_the_learners_log_probabilities_and_values(kind, lstm, tmp_path):
    maker = EnvMaker(Noise, {"kind": kind})
    learner = learner_for(maker, lstm=lstm, lr="0.002")
    with torch.no_grad():  # They start near zero, which would hide a difference further down.
        for head in (learner.network.policy, learner.network.value):
            head.layers[-1].weight.normal_(generator=torch.Generator().manual_seed(0))
    _, warm_up = next(play(maker, learner, tmp_path / "first.onnx"))
    for _ in range(3):
        learner.update(warm_up, 0)
    onnx.checker.check_model(learner.model(), full_check=True)
    batches = play(maker, learner, tmp_path / "trained.onnx")
    for _ in range(3):  # The later ones start in mid-episode.
        played, batch = next(batches)
        with torch.no_grad():
            hidden = learner.network(batch.inputs, batch.sequences)[: batch.steps]
            policy = ActionDistribution(learner.actions, learner.network.policy(hidden), batch.masked)
            logp, values = policy.log_prob(batch.samples), learner.network.value(hidden)[:, 0]
        np.testing.assert_allclose(played.column("action_logp"), logp, atol=2e-5)
        np.testing.assert_allclose(played.column("vf_preds"), values, atol=2e-5)
        assert values.std() > 1e-3
        assert set(played.column("weights_seq_no")) == {3}
    assert played.first_t.any()
    assert (batch.masked is not None) == (kind == "masked")


@pytest.mark.parametrize(("ending", "value"), [("terminated", 1), ("truncated", 2), ("never", 2)])
def test_the_value_goes_on_past_a_truncation_or_a_cut_but_not_a_termination(ending, value, tmp_path):
    maker = EnvMaker(Ticks, {"ending": ending})
    learner = learner_for(maker, gamma="0.5", lr="0.15", target_every="1000")
    _, batch = next(play(maker, learner, tmp_path / "first.onnx", rows=6))
    for update in range(100):
        learner.update(batch, update)
    played, _ = next(play(maker, learner, tmp_path / "last.onnx"))
    assert played.column("vf_preds") == pytest.approx(value, abs=0.03)  # 1 / (1 - 0.5) without an end.


def test_a_restored_learner_goes_on_exactly_as_the_saved_one(tmp_path):
    maker = EnvMaker(Noise, {"kind": "continuous"})
    texts = {"lstm": "true", "target_every": "2", "lr": "0:1e-2,100:0", "entropy_coeff": "0:0.1,100:0"}
    learner, other = learner_for(maker, **texts), learner_for(maker, seed=1, **texts)
    _, batch = next(play(maker, learner, tmp_path / "first.onnx"))
    for _ in range(4):
        learner.update(batch, 10)
    assert learner.kl.coefficient != other.kl.coefficient
    run = checkpoints.RunState("Noise", {}, {}, 0, {}, None, steps=10)
    other.restore(
        checkpoints.load(checkpoints.save(Location.of(tmp_path), run, b"", learner.arrays())).arrays
    )
    for _ in range(3):
        metrics = other.update(batch, 50)
        assert metrics == learner.update(batch, 50)
    assert (metrics["lr"], metrics["entropy_coeff"]) == (5e-3, 0.05)
    assert other.model() == learner.model()
