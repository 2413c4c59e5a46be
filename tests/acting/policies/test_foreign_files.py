"""What happens to other libraries' files before those libraries are needed."""

import os
import pickle
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from gymnasium import spaces

from rollbeam.acting.policies.spec import PolicySpec
from rollbeam.errors import UsageError
from rollbeam.io.storage.location import Location
from tests.support.policies import load

MODULES = "learner_group/learner/rl_module"
RECIPE = "class_and_ctor_args.pkl"
CHECKPOINT = [
    RECIPE,
    "learner_group/learner/state.pkl",
    f"{MODULES}/{RECIPE}",
    f"{MODULES}/default_policy/{RECIPE}",
    f"{MODULES}/default_policy/module_state.pkl",
    f"env_runner/env_to_module_connector/{RECIPE}",
    "env_runner/env_to_module_connector/MeanStdFilter/state.pkl",
    f"env_runner/module_to_env_connector/{RECIPE}",
]


def write(folder, names, data=b"x"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def fingerprint(spec):
    return PolicySpec.parse(spec).fingerprint()


@pytest.mark.parametrize(
    ("spec", "kind", "name"),
    [
        ("runs/net.PT, output=logits", "torch", "net.PT, output=logits"),
        (
            "s3://bucket/ppo.zip,vecnormalize=s3://bucket/a.pkl",
            "sb3",
            "ppo.zip,vecnormalize=s3://bucket/a.pkl",
        ),
        ("PPO_lr=0.1,gamma=0.9/checkpoint_000001,epsilon=0.1", "rllib", "checkpoint_000001,epsilon=0.1"),
        ("gs://bucket/run/best/", "rllib", "best"),
        ("checkpoint_000001", "rllib", "checkpoint_000001"),
        (Path("./best"), "rllib", "best"),
    ],
)
def test_the_form_of_a_spec_gives_its_kind(spec, kind, name):
    parsed = PolicySpec.parse(spec)
    assert (parsed.kind, parsed.name) == (kind, name)


def test_parsing_and_other_policies_import_no_framework():
    code = (
        "import sys; from rollbeam.acting.policies.spec import PolicySpec as P\n"
        "[P.parse(spec) for spec in ('a.pt', 'a.zip', './a')]\n"
        "P.parse(lambda: lambda obs: obs).fingerprint()\n"
        "print(sorted({'torch', 'ray', 'stable_baselines3'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_a_checkpoints_fingerprint_covers_what_acts_and_not_the_path(tmp_path):
    first = fingerprint(write(tmp_path / "a", CHECKPOINT))
    assert fingerprint(tmp_path / "a" / MODULES / "default_policy") == first
    changed = {
        name
        for number, name in enumerate(CHECKPOINT)
        if fingerprint(write(write(tmp_path / str(number), CHECKPOINT), [name], b"y")) != first
    }
    assert changed == set(CHECKPOINT[3:])


def test_a_checkpoint_reads_alike_from_any_store(store, tmp_path):
    root = Location.of(store.url, store.options)
    for name in CHECKPOINT:
        (root / "run" / name).write_bytes(name.encode())
        write(tmp_path / "copy", [name], name.encode())
    for folder in ("run/", f"run/{MODULES}/default_policy"):
        spec = PolicySpec.parse((root / folder).url, store.options)
        assert spec.fingerprint() == fingerprint(tmp_path / "copy")


def test_a_zips_fingerprint_covers_the_statistics_and_not_their_path(tmp_path):
    write(write(tmp_path, ["m.zip", "a.pkl", "b.pkl"]), ["c.pkl"], b"y")
    a, b, c = (fingerprint(f"{tmp_path}/m.zip,vecnormalize={tmp_path}/{name}.pkl") for name in "abc")
    assert a == b and len({a, c, fingerprint(tmp_path / "m.zip")}) == 3


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "no such folder"),
        (["data/part.parquet"], "not an RLlib checkpoint"),
        (["checkpoint_000000/a", "checkpoint_000001/a"], "Give one, such as .*checkpoint_000001"),
        (["algorithm_state.pkl", "policies/default_policy/policy_state.pkl"], "old API stack"),
        ([*CHECKPOINT, f"{MODULES}/rival/{RECIPE}"], "modules default_policy, rival"),
        (CHECKPOINT[:-1], "Copy the checkpoint whole"),
    ],
)
def test_a_folder_that_cannot_act_is_refused(tmp_path, names, message):
    with pytest.raises(UsageError, match=message):
        load(write(tmp_path / "run", names), spaces.Discrete(2))


def test_a_missing_library_is_named_and_another_zip_is_not_blamed_on_it(tmp_path, monkeypatch):
    for module in ("stable_baselines3", "ray.rllib"):
        monkeypatch.setitem(sys.modules, module, None)
    with zipfile.ZipFile(tmp_path / "model.zip", "w") as archive:
        archive.writestr("data", "{}")
        archive.writestr("policy.pth", "")
    other = shutil.make_archive(tmp_path / "other", "zip", write(tmp_path / "run", CHECKPOINT))
    for spec, message in [
        (tmp_path / "model.zip", "pip install stable-baselines3"),
        (tmp_path / "run", r"pip install 'ray\[rllib\]'"),
        (other, "not a Stable-Baselines3 model"),
    ]:
        with pytest.raises(UsageError, match=message):
            load(spec, spaces.Discrete(2))


def marking(path):
    """A pickle that makes a folder when it is loaded."""

    class Marks:
        def __reduce__(self):
            return os.mkdir, (str(path),)

    return pickle.dumps(Marks(), 2)


def test_only_loading_a_named_policy_unpickles_it(tmp_path):
    folder = write(tmp_path / "files", [*CHECKPOINT, "net.pt", "model.zip"], marking(tmp_path / "ran"))
    for spec in (folder, folder / "net.pt", f"{folder}/model.zip,vecnormalize={folder / RECIPE}"):
        fingerprint(spec)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(UsageError):
        load(folder / "net.pt", spaces.Discrete(2))
    assert (tmp_path / "ran").exists()


@pytest.mark.peers  # It runs four pipelines.
def test_files_among_the_data_are_never_loaded_as_a_policy(cli, tmp_path):
    data, named = tmp_path / "data", tmp_path / "data" / "net.pt"
    assert cli("record", "CartPole-v1", data, "--episodes", 2, "--seed", 0).status == 0
    write(data, [RECIPE, "module_state.pkl", "net.pt", "model.zip"], marking(tmp_path / "ran"))
    assert cli("evaluate", data, "--policy", "random").status == 0
    assert cli("evaluate", named, "--policy", "random").status != 0
    assert not (tmp_path / "ran").exists()
    assert cli("evaluate", data, "--policy", named).status != 0
    assert (tmp_path / "ran").exists()
