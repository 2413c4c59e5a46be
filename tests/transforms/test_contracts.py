"""What every public transform promises: type hints that Beam checks, and a docstring with its contract."""

import inspect
import re
from typing import Any, NamedTuple

import apache_beam as beam
import pyarrow as pa
import pytest
from apache_beam.typehints import TypeCheckError

import rollbeam as rb

# How to build each, what it takes (None is the pipeline itself) and what it gives.
CONTRACTS = {
    "AssembleEpisodes": (lambda path: rb.AssembleEpisodes(), dict[str, Any], rb.Episodes),
    "Evaluate": (lambda path: rb.Evaluate("random"), rb.Episodes, dict[str, Any]),
    "ReadEpisodes": (lambda path: rb.ReadEpisodes(path), None, rb.Episodes),
    "Rollout": (lambda path: rb.Rollout("CartPole-v1", episodes=1), None, rb.Episodes),
    "ToTransitions": (lambda path: rb.ToTransitions(), rb.Episodes, pa.RecordBatch),
    "WriteEpisodes": (lambda path: rb.WriteEpisodes(path, format="jsonl"), rb.Episodes, dict[str, Any]),
    "WriteTransitions": (lambda path: rb.WriteTransitions(path), pa.RecordBatch, dict[str, Any]),
}
every_transform = pytest.mark.parametrize("name", CONTRACTS)


class Step(NamedTuple):
    action: int


def collection(kind):
    pipeline = beam.Pipeline(runner="FnApiRunner", argv=[])
    if kind is None:
        return pipeline
    return pipeline | beam.Impulse() | "Source" >> beam.Map(lambda _: None).with_output_types(kind)


def taking(kind):
    return f"Take{kind}" >> beam.Map(lambda element: element).with_input_types(kind)


def test_every_public_transform_has_a_contract_here():
    classes = [name for name in rb.__all__ if inspect.isclass(getattr(rb, name))]
    assert {name for name in classes if issubclass(getattr(rb, name), beam.PTransform)} == set(CONTRACTS)


@every_transform
def test_a_wrong_input_is_refused_while_the_graph_is_built(name, tmp_path):
    build, takes, _ = CONTRACTS[name]
    for wrong in (str, pa.RecordBatch if takes is rb.Episodes else rb.Episodes):
        with pytest.raises(TypeCheckError, match=name):
            collection(wrong) | build(tmp_path / "new")


@every_transform
def test_the_output_is_typed(name, tmp_path):
    build, takes, gives = CONTRACTS[name]
    output = collection(takes) | build(tmp_path / "new")
    output | taking(gives)
    with pytest.raises(TypeCheckError):
        output | taking(str)


@pytest.mark.parametrize("kind", [dict, dict[str, int], beam.Row, Step, pa.RecordBatch, pa.Table, Any])
def test_every_kind_of_step_passes_the_check(kind):
    assert (collection(kind) | rb.AssembleEpisodes()).element_type is rb.Episodes


def test_rows_with_a_schema_pass_the_check():
    rows = collection(Step) | beam.Select("action")
    assert (rows | rb.AssembleEpisodes()).element_type is rb.Episodes


@every_transform
def test_the_docstring_states_input_output_and_what_a_second_run_does(name):
    _, takes, gives = CONTRACTS[name]
    text = " ".join(getattr(rb, name).__doc__.split())
    words = {None: "the pipeline", rb.Episodes: "`Episodes`", pa.RecordBatch: r"(?i)record ?batch"}
    stated = re.search(r"Input: (.+?) Output: (.+)", text)
    assert stated, text
    assert re.search(words.get(takes, "dict"), stated[1])
    assert re.search(words.get(gives, "dict"), stated[2][:60])
    assert re.search(r"(?i)running (the pipeline )?again", text)
