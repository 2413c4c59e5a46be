"""The names of a vector's elements, across sources and transforms."""

import numpy as np
import pyarrow as pa
import pytest

import rollbeam as rb
from rollbeam.errors import RollbeamError
from tests.support.lerobot_exports import info_of
from tests.support.lerobot_files import frames, write_v3
from tests.support.sources import read_source

JOINTS = ["shoulder", "elbow", "grip"]
PATHS = {"action": "actions", "observation.state": "obs.state", "observation.effort": "obs.effort"}


def arm(folder, number, names=JOINTS, key="action", values=(1, 2, 3)):
    vectors = {each: values if each == key else (1, 2, 3) for each in PATHS}
    columns = {each: pa.array([row] * 4, pa.list_(pa.float32(), 3)) for each, row in vectors.items()}
    features = {
        each: {"dtype": "float32", "shape": [3], "names": names if each == key else JOINTS} for each in PATHS
    }
    return write_v3(folder / f"day{number}", [[frames(number, 4, **columns)]], features=features)


def reverse(batch):
    return batch.replace(actions=lambda actions: actions[:, ::-1])


def double(batch):
    return batch.replace(actions=lambda actions: 2 * actions)


@pytest.mark.parametrize("key", PATHS)
@pytest.mark.parametrize(
    "names", [JOINTS[::-1], {"motors": JOINTS[::-1]}, {"shoulder": 2, "elbow": 1, "grip": 0}]
)
def test_joints_in_another_order_are_refused(tmp_path, key, names):
    first, second = arm(tmp_path, 1), arm(tmp_path, 2, names, key)
    message = f"{PATHS[key]} has the elements shoulder, elbow, grip, .* grip, elbow, shoulder.*transform"
    with pytest.raises(RollbeamError, match=message):
        rb.convert([first, second], tmp_path / "together")
    rb.convert(first, tmp_path / "out")
    with pytest.raises(RollbeamError, match=message):
        rb.convert(second, tmp_path / "out")
    assert len(read_source(tmp_path / "out").episodes) == 1


def test_other_labels_or_none_are_taken_and_do_not_end_the_check(tmp_path):
    for number, names in enumerate([None, JOINTS, ["m0", "m1", "m2"], ["m0", "m1", "grip"], None]):
        assert rb.convert(arm(tmp_path, number, names), tmp_path / "out")["steps"] == 4
    for number, names in enumerate([JOINTS[::-1], ["m1", "m0", "m2"]], 5):
        with pytest.raises(RollbeamError, match="elements shoulder or m0, elbow or m1, grip or m2"):
            rb.convert(arm(tmp_path, number, names), tmp_path / "out")


@pytest.mark.parametrize("values", [(3, 2, 1), (0, 0, 0), (0, 0, 1)])
def test_a_transform_that_reorders_is_the_way_on(tmp_path, values):
    rb.convert(arm(tmp_path, 1), tmp_path / "out")
    rb.convert(arm(tmp_path, 2, JOINTS[::-1], values=values), tmp_path / "out", transform=reverse)
    actions = [tuple(each.actions[0]) for each in read_source(tmp_path / "out").episodes]
    assert actions == [(1, 2, 3), values[::-1]]


@pytest.mark.parametrize("transform", [reverse, double])
def test_one_transform_for_both_orders_is_still_refused(tmp_path, transform):
    sources = [arm(tmp_path, 1), arm(tmp_path, 2, JOINTS[::-1])]
    with pytest.raises(RollbeamError, match="actions has the elements"):
        rb.convert(sources, tmp_path / "out", transform=transform)


def test_a_dropped_member_may_have_any_order(tmp_path):
    sources = [arm(tmp_path, 1), arm(tmp_path, 2, JOINTS[::-1], "observation.effort")]
    assert rb.convert(sources, tmp_path / "out", drop=["obs.effort"])["steps"] == 8


@pytest.mark.parametrize("transform", [reverse, double])
@pytest.mark.parametrize("is_direct", [True, False])
def test_an_export_does_not_name_changed_elements(tmp_path, transform, is_direct):
    sources = [arm(tmp_path, 1, values=(0, 0, 0)), arm(tmp_path, 2)]
    if is_direct:
        rb.convert(sources, tmp_path / "out", to="lerobot", transform=transform)
    else:
        for source in sources:
            rb.convert(source, tmp_path / "dataset", transform=transform)
        rb.convert(tmp_path / "dataset", tmp_path / "out", to="lerobot")
    features = info_of(tmp_path / "out")["features"]
    assert (features["action"]["names"], features["observation.state"]["names"]) == (None, JOINTS)


@pytest.mark.parametrize("seed", range(5))
def test_names_follow_any_reordering(tmp_path, seed):
    order = np.random.default_rng(seed).permutation(3)
    (tmp_path / "log.csv").write_text("obs,shoulder,elbow,grip,reward,terminated\n0,1.5,2.5,3.5,0,1\n")
    (table,) = read_source(tmp_path / "log.csv", mapping={"actions": JOINTS}).episodes
    (robot,) = read_source(arm(tmp_path, 1)).episodes
    table, robot = (each.replace(actions=each.actions[:, order]) for each in (table, robot))
    assert table.spec.names["actions"] == tuple(JOINTS[at] for at in order)
    assert robot.spec.positions["actions"] == {JOINTS[at]: place for place, at in enumerate(order)}
