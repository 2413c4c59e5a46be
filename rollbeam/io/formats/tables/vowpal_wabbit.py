"""Vowpal Wabbit's decision logs (DSJSON), as the columns of a bandit log."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from rollbeam.errors import DataError
from rollbeam.io.steps.cells import members_of, read_scalars
from rollbeam.io.steps.rows import RawRows

# `a` and `p` are the ranking of all actions and its probabilities, and would be taken for the action.
_RENAMED = {"EventId": "eps_id", "_label_probability": "action_prob", "a": "ranking", "p": "ranking_probs"}
_REMARK = (
    "This is a Vowpal Wabbit log: the reward is minus the cost, and actions count from 0, so each is one "
    "less than its _label_Action."
)


def as_steps(rows: RawRows, remarks: set[str]) -> RawRows:
    """Each decision as an episode of one step. The rows of any other log are returned as they are."""
    if "_label_cost" not in rows.batch.schema.names or "_outcomes" in rows.batch.schema.names:
        return rows
    remarks.add(_REMARK)
    costs, has_cost, _ = read_scalars(rows.column("_label_cost"), "float64", None)
    labels, has_label, _ = read_scalars(rows.column("_label_Action"), "int64", None)
    indexes, has_index, _ = read_scalars(rows.column("_labelIndex"), "int64", None)
    actions = np.where(has_label, labels - 1, indexes)
    lacking = ~has_cost | ~(has_label | has_index) | (actions < 0)
    fault = DataError("the line is no decision with _label_cost and _label_Action", "Correct it.")
    batch = pa.RecordBatch.from_arrays(
        rows.batch.columns,
        schema=pa.schema(
            [field.with_name(_RENAMED.get(field.name, field.name)) for field in rows.batch.schema]
        ),
    )
    added = {
        "actions": pa.array(actions, mask=lacking),
        "rewards": pa.array(0.0 - costs, mask=lacking),
        "terminateds": pa.repeat(True, len(rows)),
        "t": pa.repeat(0, len(rows)),
    }
    if context := members_of(rows.column("c")):
        batch = batch.drop_columns("c")
        shared = [(field, column) for field, column in context if field.name != "_multi"]
        for field, column in context:
            if (
                field.name == "_multi"
            ):  # The actions' own features, of which each decision has another number.
                batch = batch.append_column(field.with_name("candidates"), column)
        if shared:
            fields, columns = zip(*shared, strict=True)
            added["obs"] = pa.StructArray.from_arrays(columns, fields=fields)
    for name, column in added.items():
        if name not in batch.schema.names:
            batch = batch.append_column(name, column)
    return replace(
        rows, batch=batch, faults=dict.fromkeys(np.flatnonzero(lacking).tolist(), fault) | dict(rows.faults)
    )
