import pickle

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.options.pipeline_options import PipelineOptions

from rollbeam.episodes.batch import Episodes
from rollbeam.errors import UsageError
from rollbeam.transforms.evaluate import Evaluate
from tests.evaluation.cases import (
    MODEL,
    anonymous,
    close_to,
    cut_up,
    evaluate,
    stay_or_leave,
    stay_or_leave_value,
)

RUNNERS = ["FnApiRunner", "BundleBasedDirectRunner"]


def only_output(runner, batches, transform, folder):
    def save(element):
        with open(folder / "output", "xb") as file:  # A second element would fail here.
            pickle.dump(element, file)

    with beam.Pipeline(runner=runner, options=PipelineOptions([])) as pipeline:
        episodes = pipeline | beam.Create(range(len(batches))) | beam.Map(lambda i: batches[i])
        _ = episodes | transform | beam.Map(save)
    element = pickle.loads((folder / "output").read_bytes())
    (folder / "output").unlink()
    return element


@pytest.fixture
def episodes():
    return stay_or_leave(np.random.default_rng(0), 300, 0.8)


@pytest.mark.parametrize("runner", RUNNERS)
def test_pieces_give_the_result_of_whole_episodes(runner, episodes, tmp_path):
    (tmp_path / "table.json").write_text('{"probs": [[0.2, 0.8]]}')
    batches = cut_up(np.random.default_rng(1), episodes, 30)
    transform = Evaluate({"target": str(tmp_path / "table.json")}, gamma=0.9, seed=3, **MODEL)
    result = only_output(runner, batches, transform, tmp_path)
    assert anonymous(result) == close_to(evaluate(episodes, gamma=0.9, seed=3, **MODEL))


@pytest.mark.parametrize("runner", RUNNERS)
def test_models_are_fitted_inside_the_pipeline(runner, episodes, tmp_path):
    (tmp_path / "table.json").write_text('{"probs": [[0.2, 0.8]]}')
    options = {"gamma": 0.9, "estimators": "all", "fit_behaviour": True}
    transform = Evaluate(str(tmp_path / "table.json"), **options)
    result = only_output(runner, cut_up(np.random.default_rng(1), episodes, 30), transform, tmp_path)
    assert result == close_to(evaluate(episodes, tmp_path / "table.json", **options))
    assert result["policies"][0]["estimates"]["dm"]["value"] == pytest.approx(
        stay_or_leave_value(0.8), rel=0.01
    )


@pytest.mark.parametrize("runner", RUNNERS)
def test_no_input_is_an_error(runner, tmp_path):
    with pytest.raises(Exception, match="there are no episodes to evaluate"):
        only_output(runner, [], Evaluate("random"), tmp_path)


def test_mistakes_fail_while_the_pipeline_is_built():
    with pytest.raises(UsageError, match="gamma"):
        Evaluate("random", gamma=2)
    pipeline = beam.Pipeline(runner="FnApiRunner", options=PipelineOptions([]))
    with pytest.raises(beam.typehints.TypeCheckError, match=Episodes.__name__):
        _ = pipeline | beam.Create(["text"]) | Evaluate("random")
