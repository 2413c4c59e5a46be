"""The functions and the README's pipeline in a real Jupyter kernel. `make test-floors` has pandas 2."""

import nbformat
from nbclient import NotebookClient

from tests.e2e.docs.manual import examples
from tests.support.cli import PROJECT, stored_rows

FUNCTIONS = """
import gymnasium as gym, pandas, rollbeam as rb, sys

def mostly_right(obs):
    return {"probs": [[0.4, 0.6]] * len(obs)}

rb.record(gym.make("CartPole-v1"), "data/a", policy=mostly_right, episodes=400, seed=0, workers=2)
rb.convert("data/a", "data/b")
rb.write(rb.open_dataset("data/b").episodes(), "data/c")
result = rb.evaluate("data/c", {"same": mostly_right})
assert rb.verify("data/c")["ok"] and rb.inspect("data/c")["episodes"] == 400
assert not rb.clean("data/c")["removed"]
assert "apache_beam" not in sys.modules
print(round(result["policies"][0]["estimates"]["is"]["value"] * 400))
"""


def test_in_a_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PROJECT))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    (pipeline,) = [each.text for each in examples("docs/api.md") if "beam.Pipeline" in each.text]
    notebook = nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell(code) for code in (FUNCTIONS, pipeline)]
    )
    NotebookClient(notebook, timeout=300, kernel_name="python3").execute(cwd=tmp_path)
    first, second = (cell.outputs for cell in notebook.cells)
    shown = [output.data["text/plain"] for output in first if output.output_type == "display_data"]
    assert shown[0] == "400 of 400 episodes"
    assert "".join(output.get("text", "") for output in first) == f"{len(stored_rows(tmp_path / 'data/a'))}\n"
    assert "'uniform'" in "".join(output.get("text", "") for output in second)
    assert len(stored_rows(tmp_path / "data/pipeline")["eps_id"].unique()) == 1000
