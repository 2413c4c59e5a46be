import copy
import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy import special, stats
from torch import distributions, nn

from rollbeam.acting.policies.distributions import PolicyFailure
from rollbeam.acting.policies.scoring import score_actions
from rollbeam.acting.policies.spec import PolicySpec
from rollbeam.errors import UsageError
from tests.support.policies import VECTOR, act, actor_of, load, logs, ours

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")

THREE = spaces.Discrete(3)
OBS = np.random.default_rng(0).normal(size=(7, 3)).astype(np.float32)
HERE = __name__


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 3), nn.Dropout())


NAMED = network()


def by_hand(net, obs=OBS):
    return obs @ net[0].weight.detach().numpy().T + net[0].bias.detach().numpy()


def assert_acts_as(net, spec):
    policy = load(spec, THREE)
    decision = act(policy, OBS)
    expected = special.log_softmax(by_hand(net), axis=1)[np.arange(len(OBS)), decision.actions]
    np.testing.assert_allclose(decision.outputs["action_logp"], expected, atol=1e-6)
    np.testing.assert_allclose(score_actions(policy, logs(policy, decision, OBS)), expected, atol=1e-6)


def fingerprint(spec, *arguments):
    return PolicySpec.parse(spec).fingerprint(*arguments)


class Returning(nn.Module):
    def __init__(self, result):
        super().__init__()
        self.result = result

    def forward(self, obs):
        return self.result(obs)


class Adding(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("initial_state", torch.zeros(3))

    def forward(self, obs, state):
        return {"logits": state + obs, "state_out": state + obs}


def test_a_module_runs_in_eval_mode_and_leaves_the_callers_things_alone():
    net = network()
    net.remembered = net(torch.ones(1, 3))
    before = copy.deepcopy(net.state_dict()), torch.get_rng_state(), torch.get_num_threads()
    assert_acts_as(net, (net, "output=logits"))
    assert net.training and net[1].training and net[0].weight.requires_grad
    torch.testing.assert_close((net.state_dict(), torch.get_rng_state(), torch.get_num_threads()), before)


def test_a_module_gets_one_thread_and_no_gradients():
    def probe(obs):
        return {"logits": obs, "threads": torch.get_num_threads(), "gradients": torch.is_grad_enabled()}

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        outputs = act(load(Returning(probe), THREE), OBS).outputs
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)
    assert set(outputs["threads"]) == {1} and not outputs["gradients"].any()


@pytest.mark.parametrize("name", ["NAMED", "network"])
def test_a_reference_names_a_module_or_its_factory(name):
    assert_acts_as(NAMED, f"{HERE}:{name},output=logits")


def test_a_scripted_instance_can_be_sent_to_workers():
    spec = PolicySpec.parse((torch.jit.script(network()), "output=logits"))
    sent = pickle.loads(pickle.dumps(spec))
    assert_acts_as(NAMED, sent)
    assert sent.fingerprint() == spec.fingerprint()


def exported(net, path, rows=2, dynamic=True, inputs=1):
    shapes = ({0: torch.export.Dim("batch")},) * inputs if dynamic else None
    example = tuple(torch.zeros(rows, 3) for _ in range(inputs))
    torch.export.save(torch.export.export(net, example, dynamic_shapes=shapes), path)


def traced(net, path):
    torch.jit.trace(net, torch.zeros(1, 3), check_trace=False).save(path)


SAVERS = {
    "whole.pth": torch.save,
    "double.pt": lambda net, path: torch.save(net.double(), path),
    "scripted.pt": lambda net, path: torch.jit.script(net).save(path),
    "traced.pt": lambda net, path: traced(net.eval(), path),
    "dynamic.pt2": lambda net, path: exported(net.eval(), path),
    "one,row.pt2": lambda net, path: exported(net.eval(), path, rows=1, dynamic=False),
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_saved_module_acts_as_the_original(tmp_path, name):
    SAVERS[name](network(), tmp_path / name)
    assert_acts_as(NAMED, f"{tmp_path / name},output=logits")


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda net, path: torch.save(net.state_dict(), path), "state_dict.*package.module:factory"),
        (lambda net, path: path.write_bytes(b"PK cut short"), "does not load as a torch module"),
        (lambda net, path: path.write_bytes(b"cabsent_models\nNet\n."), "absent_models.*can be imported"),
        (traced, "training mode"),
        (exported, "training mode"),
        (lambda net, path: exported(net.eval(), path, dynamic=False), "exactly 2 rows.*dynamic_shapes"),
    ],
)
def test_an_unusable_file_is_refused(tmp_path, save, message):
    save(network(), tmp_path / "net.pt2")
    with pytest.raises(UsageError, match=message):
        load(f"{tmp_path}/net.pt2,output=logits", THREE)


@pytest.mark.parametrize(
    "save",
    [torch.save, SAVERS["scripted.pt"], lambda net, path: exported(net, path, inputs=2)],
    ids=["whole", "scripted", "exported"],
)
def test_a_recurrent_module_carries_its_state(tmp_path, save):
    save(Adding(), tmp_path / "net.pt2")
    actor = actor_of(load(tmp_path / "net.pt2", THREE), 1)
    logits = [actor.act(obs[None]).outputs["action_dist_inputs"][0] for obs in OBS]
    np.testing.assert_allclose(logits, OBS.cumsum(axis=0), atol=1e-6)


@pytest.mark.parametrize("wrap", [lambda normal: normal, lambda normal: distributions.Independent(normal, 1)])
def test_a_normal_declares_itself(wrap):
    decision = act(load(Returning(lambda obs: wrap(distributions.Normal(obs, obs.exp()))), VECTOR), OBS)
    expected = stats.norm.logpdf(decision.actions, OBS, np.exp(OBS)).sum(axis=1)
    np.testing.assert_allclose(decision.outputs["action_logp"], expected, atol=1e-5)


def test_a_categorical_declares_itself_beside_other_outputs():
    module = Returning(lambda obs: (distributions.Categorical(probs=obs.softmax(1)), obs[:, 0]))
    decision = act(load((module, "output=logits+vf_preds"), THREE), OBS)
    expected = special.log_softmax(OBS, axis=1)[np.arange(len(OBS)), decision.actions]
    np.testing.assert_allclose(decision.outputs["action_logp"], expected, atol=1e-6)
    assert decision.outputs["vf_preds"].tolist() == OBS[:, 0].tolist()


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda obs: obs, "does not say what its outputs"),
        (lambda obs: distributions.Laplace(obs, 1), "Laplace"),
    ],
)
def test_the_meaning_of_an_output_is_never_guessed(result, message):
    with pytest.raises(PolicyFailure, match=message):
        act(load(Returning(result), VECTOR), OBS)


def test_a_module_that_samples_follows_the_runs_seed():
    policy = load((Returning(torch.randn_like), "output=actions"), VECTOR)
    first, again, other = (act(policy, OBS, seed=seed).actions.tolist() for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("form", [lambda net: net, lambda net: net.bfloat16(), torch.jit.script])
def test_the_fingerprint_covers_an_instances_weights(form):
    assert (
        fingerprint(form(network())) == fingerprint(form(network().eval())) != fingerprint(form(network(1)))
    )


def test_the_fingerprint_covers_the_weights_that_a_factory_loads(tmp_path):
    def plain():
        return torch.load(tmp_path / "net.pt", weights_only=False)

    def with_spaces(observation_space, action_space):
        return plain()

    found = []
    for seed in (0, 0, 1):
        torch.save(network(seed), tmp_path / "net.pt")
        found.append((fingerprint(plain), fingerprint(with_spaces, (ours(VECTOR), ours(THREE)))))
    assert found[0] == found[1] and not set(found[0]) & set(found[2])
