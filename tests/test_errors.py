"""A problem's fields, and its remedy in each front end's own options."""

import pickle

import apache_beam as beam
import pytest

import rollbeam as rb
from rollbeam.errors import DataError, StorageError, UsageError

BAD = "episode,step,obs,action,reward\n1,0,0.5,0,1\n1,1,0.5,0,oops\n"


def test_an_error_inside_another_keeps_its_fields():
    inner = DataError("it is NaN", "Fill it in.", place="row 3")
    outer = pickle.loads(pickle.dumps(UsageError(inner, "Or leave it out.", place="a.csv")))
    assert (outer.code, outer.place, outer.cause) == ("bad_usage", "a.csv: row 3", "it is NaN")
    assert outer.remedy == "Fill it in. Or leave it out."
    assert str(outer) == "a.csv: row 3: it is NaN. Fill it in. Or leave it out."
    assert str(StorageError("A plug-in's whole message.")) == "A plug-in's whole message."


def test_the_command_names_flags_and_a_transform_keywords(cli, tmp_path):
    (log := tmp_path / "--on-error.csv").write_text(BAD)
    assert "add --on-error skip." in cli("convert", log, tmp_path / "out").err
    with pytest.raises(DataError) as caught, beam.Pipeline("FnApiRunner", argv=[]) as pipeline:
        pipeline | rb.ReadEpisodes(log)
    error = caught.value
    assert (error.code, error.place) == ("bad_data", f"{log}, line 3, column 'reward'")
    assert error.cause == "'oops' is not a number (float64)"
    assert error.remedy.endswith('add on_error="skip".') and "--" not in error.remedy
