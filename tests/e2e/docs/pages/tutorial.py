"""The tutorial, whose last step checks its estimate by playing the policy."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from tests.e2e.docs.expectations import after
from tests.e2e.docs.outcomes import discounted_return, figures
from tests.e2e.docs.pages.evaluating import softmax
from tests.support.cli import stored_rows

PAGE = "docs/tutorial.md"


@after(PAGE, "> steps.csv")
def each_line_has_seven_cells(scratch):
    assert {line.count(",") for line in Path("steps.csv").read_text().splitlines()} == {6}


@after(PAGE, "convert steps.csv")
def the_log_is_two_episodes_without_final_observations(scratch):
    assert stored_rows("data/logged").select(["eps_id", "obs", "new_obs", "terminateds"]).to_pydict() == {
        "eps_id": ["a", "a", "b"],
        "obs": [[0.0, 0.5], [0.1, 0.4], [0.3, 0.2]],
        "new_obs": [[0.1, 0.4], None, None],
        "terminateds": [False, True, True],
    }


@after(PAGE, "return > 50")
def the_long_episodes_are_selected(scratch):
    lengths = stored_rows("data/random").to_pandas().groupby("eps_id").size()
    first = scratch.names["lucky"][0].ids[0]
    assert lengths[first] > 50 and scratch.out == f"{(lengths > 50).sum()} ({lengths[first]}, 4)\n"


@after(PAGE, "rollbeam evaluate")
def the_estimate_is_per_decision_importance_sampling(scratch):
    rows = stored_rows("data/random").to_pandas().sort_values(["eps_id", "t"])
    model = onnxruntime.InferenceSession("runs/first/final.onnx")
    (logits,) = model.run(["action_dist_inputs"], {model.get_inputs()[0].name: np.stack(rows.obs)})
    rows["ratio"] = softmax(logits)[np.arange(len(rows)), rows.actions] / 0.5
    scratch.estimate = (rows.groupby("eps_id").ratio.cumprod() * rows.rewards * 0.95**rows.t).sum() / 2000
    assert figures("PDIS", scratch.out) == pytest.approx([scratch.estimate], rel=1e-3)


@after(PAGE, "data/trained")
def playing_the_policy_bears_out_the_estimate(scratch):
    assert float(scratch.out) == pytest.approx(discounted_return("data/trained", 0.95))
    assert float(scratch.out) == pytest.approx(scratch.estimate, rel=0.1)
