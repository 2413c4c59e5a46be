"""Hourly logs of users' episodes, and what a dataset holds by two readers that share no code."""

import gzip
import io

import pyarrow as pa
import pyarrow.parquet as pq

import rollbeam as rb

COLUMNS = ("eps_id", "t", "obs", "rewards", "user", "terminateds")


def step(eps_id, t, user, ends):
    return eps_id, t, t + 0.5, float(len(eps_id) + t), user, ends


def episode(eps_id, length, user):
    return [step(eps_id, t, user, t == length - 1) for t in range(length)]


def write_log(path, steps, *, numbered=True):
    """A CSV file with no new_obs column, so that a piece's last one is unknown until a later file comes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [
        ("episode", "step", "obs", "reward", "user", "terminated", "action"),
        *((*row, 1) for row in steps),
    ]
    path.write_text(
        "".join(",".join(map(str, row if numbered else row[:1] + row[2:])) + "\n" for row in rows)
    )


def as_steps(table):
    return sorted(zip(*table.select(COLUMNS).to_pydict().values(), strict=True)) if len(table) else []


def our_steps(path, **options):
    return as_steps(rb.open_dataset(path, **options).to_arrow().read_all())


def plain_steps(store):
    """As pyarrow alone reads `data/`."""
    files = store.filesystem()
    contents = [files.cat_file(path) for path in files.find(f"{store.url}/data/")]
    return sorted(row for each in contents for row in as_steps(pq.read_table(io.BytesIO(each))))


def everything_in(store):
    """By file, its bytes and the text of all that they decode to."""
    files, found = store.filesystem(), {}
    for path in files.find(f"{store.url}/"):
        data = files.cat_file(path)
        if data.startswith(b"PAR1"):
            data += repr(pq.read_table(pa.BufferReader(data)).to_pydict()).encode()
        found[path] = data + (gzip.decompress(data) if path.endswith(".gz") else b"")
    return found
