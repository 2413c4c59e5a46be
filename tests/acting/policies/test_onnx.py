import functools
import shutil

import numpy as np
import onnx
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.distributions import Categorical, Normal

from rollbeam.acting.env_loop import Decision
from rollbeam.acting.policies.scoring import score_actions
from rollbeam.acting.policies.spec import PolicySpec
from rollbeam.errors import UsageError
from tests.support.policies import VECTOR, act, actor_of, load, logs, scaled

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore::FutureWarning",
    "ignore::UserWarning",
    "ignore::torch.jit.TracerWarning",
)

TWO = spaces.Discrete(2)
OBS = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
X = torch.tensor(OBS)


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")  # The exporter may import the runtime before we do.
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Net(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


@pytest.fixture
def export(tmp_path):
    def export(model, *inputs, dynamo=False, **options):
        torch.onnx.export(model.eval(), inputs, tmp_path / "model.onnx", dynamo=dynamo, **options)
        return tmp_path / "model.onnx"

    return export


def assert_samples_from(decision, logits):
    expected = Categorical(logits=logits).log_prob(torch.tensor(decision.actions))
    np.testing.assert_allclose(decision.outputs["action_logp"], expected, atol=1e-5)
    np.testing.assert_allclose(decision.outputs["action_dist_inputs"], logits, atol=1e-5)


@pytest.mark.parametrize("example", [X[:1], X[:2], X[0], X[:1].double()], ids=["1", "2", "bare", "double"])
def test_a_plain_export_works_once_its_output_is_declared(export, example):
    model = nn.Linear(3, 2).to(example.dtype)
    path = export(model, example)
    with pytest.raises(UsageError, match=",output=logits or ,output=probs or ,output=q_values"):
        load(path, TWO)
    assert_samples_from(act(load(f"{path},output=logits", TWO), OBS), model(X.to(example.dtype)))
    with pytest.raises(UsageError, match="needs 3 numbers"):
        load(f"{path},output=logits", spaces.Discrete(3))
    with pytest.raises(UsageError, match="do not fit"):
        load(f"{path},output=logits", TWO, spaces.Box(0, 1, (4,)))


def test_the_new_exporter_with_named_dict_inputs_and_weights_beside_the_model(export, tmp_path):
    class Keyed(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(3, 200), nn.Linear(200, 2))

        def forward(self, batch):
            return self.body(batch["b"] - 2 * batch["a"])

    model, space = Keyed(), spaces.Dict(a=VECTOR, b=VECTOR)
    path = export(model, kwargs={"batch": {"b": X[:1].clone(), "a": X[:1].clone()}}, dynamo=True)
    policy = load(f"{path},output=logits", TWO, space)
    assert_samples_from(act(policy, {"a": OBS, "b": 3 * OBS}, slots=5), model({"a": X, "b": 3 * X}))

    weights, before = tmp_path / "model.onnx.data", PolicySpec.parse(path).fingerprint()
    weights.write_bytes(weights.read_bytes()[::-1])
    assert PolicySpec.parse(path).fingerprint() != before
    (inner := tmp_path / "inner").mkdir()
    shutil.copy(path, inner)
    with pytest.raises(UsageError, match="copy it too"):
        load(inner / "model.onnx", TWO, space)
    (inner / "model.onnx.data").symlink_to(weights)
    with pytest.raises(UsageError, match="outside the model's folder"):
        load(inner / "model.onnx", TWO, space)
    for location in ("../model.onnx.data", str(weights)):
        proto = onnx.load(path, load_external_data=False)
        for entry in (entry for tensor in proto.graph.initializer for entry in tensor.external_data):
            entry.value = location if entry.key == "location" else entry.value
        (inner / "model.onnx").write_bytes(proto.SerializeToString())
        with pytest.raises(UsageError, match="outside the model's folder"):
            load(inner / "model.onnx", TWO, space)


def test_metadata_declares_a_q_network_and_options_override_it(export):
    model = nn.Linear(3, 2)
    proto = onnx.load(path := export(model, X[:1]))
    onnx.helper.set_model_props(proto, {"rollbeam.output": "q_values", "rollbeam.epsilon": "0.5"})
    onnx.save(proto, path)
    best = model(X).argmax(1).numpy()
    actions, outputs = act(load(path, TWO), OBS)
    np.testing.assert_allclose(np.exp(outputs["action_logp"]), np.where(actions == best, 0.75, 0.25))
    actions, outputs = act(load(f"{path},epsilon=0", TWO), OBS)
    assert (actions.tolist(), outputs["action_logp"].tolist()) == (best.tolist(), [0] * 5)


def test_discrete_observations_are_indices_or_one_hot(export):
    states, embedding, linear = torch.tensor([3, 0, 2]), nn.Embedding(4, 2), nn.Linear(4, 2)
    policy = load(export(embedding, states[:1], output_names=["logits"]), TWO, spaces.Discrete(4))
    assert_samples_from(act(policy, states.numpy()), embedding(states))
    for example in (torch.zeros(1, 4), torch.zeros(4)):
        policy = load(export(linear, example, output_names=["logits"]), TWO, spaces.Discrete(4, start=5))
        assert_samples_from(act(policy, states.numpy() + 5), linear(torch.eye(4)[states]))


def test_nested_observations_are_flattened_as_gymnasium_does(export):
    space, model = spaces.Tuple([spaces.Discrete(3), VECTOR, spaces.MultiDiscrete([2, 2])]), nn.Linear(10, 2)
    space.seed(0)
    samples = [space.sample() for _ in range(4)]
    policy = load(export(model, torch.zeros(1, 10), output_names=["logits"]), TWO, space)
    flat = torch.tensor(np.array([spaces.flatten(space, sample) for sample in samples])).float()
    assert_samples_from(act(policy, tuple(map(np.array, zip(*samples, strict=True))), slots=4), model(flat))


def test_inputs_that_could_be_swapped_must_be_named(export):
    model, space = Net(lambda layer, b, a: layer(b - 2 * a), nn.Linear(3, 2)), spaces.Dict(a=VECTOR, b=VECTOR)
    path = export(model, X[:1], X[1:2], output_names=["logits"])
    with pytest.raises(UsageError, match=r"more than one way.*inputs=a\+b"):
        load(path, TWO, space)
    assert_samples_from(
        act(load(f"{path},inputs=b+a", TWO, space), {"a": OBS, "b": -OBS}, slots=5), model(-X, X)
    )


def test_a_mask_applies_whether_or_not_the_model_takes_it(export):
    layer, space = nn.Linear(3, 2), spaces.Dict(action_mask=spaces.MultiBinary(2), observations=VECTOR)
    mask = torch.tensor([[1, 0], [0, 1], [1, 1], [0, 1], [1, 0]], dtype=torch.int8)
    inside = Net(lambda layer, x, mask: layer(x).masked_fill(~mask, -torch.inf), layer)
    for model, inputs in ((layer, [X[:1]]), (inside, [X[:1], mask[:1].bool()])):
        path = export(
            model, *inputs, input_names=["x", "action_mask"][: len(inputs)], output_names=["logits"]
        )
        decision = act(load(path, TWO, space), {"observations": OBS, "action_mask": mask.numpy()}, slots=5)
        assert_samples_from(decision, inside(X, mask.bool()))


def test_images_are_cast_but_never_reshaped_into_another_layout(export):
    model = nn.Sequential(nn.Conv2d(3, 2, 4), nn.Flatten())
    path = export(model, torch.zeros(1, 3, 4, 4), output_names=["logits"])
    images = np.random.default_rng(0).integers(4, size=(2, 3, 4, 4), dtype=np.uint8)
    policy = load(path, TWO, spaces.Box(0, 255, (3, 4, 4), np.uint8))
    assert_samples_from(act(policy, images), model(torch.tensor(images).float()))
    with pytest.raises(UsageError, match="do not fit"):
        load(path, TWO, spaces.Box(0, 255, (4, 4, 3), np.uint8))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_gaussian_with_a_shared_log_std_and_extra_outputs(export, dynamic):
    log_std = torch.tensor([-1.0, 0.5])
    model = Net(lambda layer, x: (layer(x), log_std * 1, x.sum(1), torch.tensor(7)), nn.Linear(3, 2))
    path = export(model, X[:1], input_names=["x"], dynamic_axes={"x": {0: "batch"}} if dynamic else None)
    policy = load(
        f"{path},output=mean+log_std+vf_preds+weights_seq_no,bounds=squash", spaces.Box(-2, 2, (2,))
    )
    for rows in (1, 2, 5):
        outputs = act(policy, OBS[:rows]).outputs
        expected = Normal(model(X[:rows])[0], log_std.exp()).log_prob(torch.tensor(outputs["raw_actions"]))
        np.testing.assert_allclose(outputs["action_logp"], expected.sum(1), atol=1e-5)
        np.testing.assert_allclose(outputs["vf_preds"], OBS[:rows].sum(1), atol=1e-6)
        assert outputs["weights_seq_no"].tolist() == [7] * rows


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_lstm_acts_and_scores_as_torch_runs_the_whole_sequence(export, dynamic):
    def step(lstm, head, obs, h, c, action, reward):
        hidden, (h, c) = lstm(torch.cat([obs, action, reward[:, None]], 1)[None], (h, c))
        return head(hidden[0]), h, c

    lstm, head, state = nn.LSTM(6, 4, num_layers=2), nn.Linear(4, 2), torch.zeros(2, 1, 4)
    names = ["obs", "state_in_h", "state_in_c", "prev_action", "prev_reward"]
    path = export(
        Net(step, lstm, head),
        *(X[:1], state, state.clone(), torch.zeros(1, 2), torch.zeros(1)),
        input_names=names,
        output_names=["logits", "state_out_h", "state_out_c"],
        dynamic_axes={name: {int("state" in name): "batch"} for name in names} if dynamic else None,
    )
    policy, rewards, steps = load(path, TWO), np.arange(5.0), []
    actor = actor_of(policy, 3)
    for t in range(5):
        steps.append(actor.act(np.stack([-OBS[t], OBS[t], 2 * OBS[t]])))
        actor.observe(np.full(3, rewards[t]), np.array([True, False, t == 2]))
    actions = np.array([step.actions[1] for step in steps])
    previous = torch.cat(
        [torch.eye(2)[[0, *actions[:-1]]], torch.tensor([0, *rewards[:-1]]).float()[:, None]], 1
    )
    expected = Categorical(logits=head(lstm(torch.cat([X, previous], 1))[0])).log_prob(torch.tensor(actions))
    np.testing.assert_allclose([step.outputs["action_logp"][1] for step in steps], expected, atol=1e-5)
    assert steps[0].outputs["state_out"]["h"].shape == (3, 2, 4)
    episodes = logs(policy, Decision(actions, {}), OBS, lengths=[5], rewards=rewards)
    np.testing.assert_allclose(score_actions(policy, episodes), expected, atol=1e-5)


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs\n", b"PK\x03\x04"])
def test_a_file_that_is_no_model_is_refused(tmp_path, content):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(UsageError, match="Export it again"):
        load(tmp_path / "m.onnx", TWO)


def test_a_factorys_fingerprint_follows_its_torch_weights():
    def fingerprint(seed):
        torch.manual_seed(seed)
        return PolicySpec.parse(functools.partial(scaled, 1.0, nn.Linear(3, 2))).fingerprint()

    assert fingerprint(0) == fingerprint(0) != fingerprint(1)
