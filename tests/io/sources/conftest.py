import json

import pytest

from tests.support.cli import stored_rows


class Logs:
    """A folder of logs and its dataset. Step `n` observes `n`, and every fourth step ends an episode."""

    def __init__(self, cli, folder):
        self.cli, self.folder, self.data = cli, folder / "logs", folder / "data"
        self.folder.mkdir()

    def text(self, steps, keys=("episode", "step"), csv=False, **changes):
        cells = [{"episode": f"e{n // 4}", "step": n % 4, "timestamp": 1_790_000_000 + n} for n in steps]
        rows = [
            {key: each[key] for key in keys}
            | {"obs": n, "action": n % 2, "terminated": n % 4 == 3, "reward": n + 0.25}
            | changes
            for n, each in zip(steps, cells, strict=True)
        ]
        lines = (
            [",".join(map(str, each)) for each in [rows[0], *map(dict.values, rows)]]
            if csv
            else map(json.dumps, rows)
        )
        return "".join(f"{line}\n" for line in lines)

    def write(self, name, steps, keys=("episode", "step"), **changes):
        (self.folder / name).write_text(self.text(steps, keys, ".csv" in name, **changes))
        return self.folder / name

    def convert(self, *options):
        return self.cli("convert", self.folder, self.data, "--json", *options)

    def check(self, steps):
        rows = stored_rows(self.data).sort_by("obs")
        assert rows["obs"].to_pylist() == list(steps) and rows["t"].to_pylist() == [n % 4 for n in steps]
        assert self.cli("verify", self.data).status == 0
        found, episodes = self.cli("inspect", self.data, "--json").json, {n // 4 for n in steps}
        assert (found["episodes"], found["open"]) == (
            len(episodes),
            sum(4 * each + 3 not in steps for each in episodes),
        )
        return rows


@pytest.fixture
def logs(cli, tmp_path):
    return Logs(cli, tmp_path)


@pytest.fixture(params=["", "episode", "episode step", "episode timestamp"])
def keys(request):
    return request.param.split()
