"""Users' pipelines for the Dask tests. A client process imports them from here."""

import apache_beam as beam

import rollbeam as rb

LAKE = {"env": "FrozenLake-v1", "episodes": 240, "seed": 0}


def pipeline(options):
    from apache_beam.runners.dask.dask_runner import DaskRunner

    return beam.Pipeline(runner=DaskRunner(), argv=options)


def run(options, build, *arguments):
    """The elements of the last step."""
    p = pipeline(options)
    build(p, *arguments)
    running = p.run()
    with running.client:
        return list(running.futures[0].result())


def record(p, dataset):
    return p | rb.Rollout(**LAKE) | rb.ToTransitions() | rb.WriteTransitions(dataset)


def export(p, source, destination, format="jsonl", rows=None):
    return p | rb.ReadEpisodes(source) | rb.WriteEpisodes(destination, format=format, max_rows_per_file=rows)


def evaluate(p, source, policy):
    return p | rb.ReadEpisodes(source) | rb.Evaluate(policy, gamma=0.9)


def branches(p):
    numbers = p | beam.Create([1])
    numbers | beam.Map(lambda number: number / 0)
    return numbers | beam.Map(str)


def tags(p):
    return (p | beam.Create([1]) | beam.Map(abs).with_outputs("bad", main="good")).bad | beam.Map(str)


def windows(p):
    timed = p | beam.Create([0, 10]) | beam.Map(lambda time: beam.window.TimestampedValue(("key", 1), time))
    return timed | beam.WindowInto(beam.window.FixedWindows(5)) | beam.CombinePerKey(sum)


def shared_side_input(p):
    numbers = p | beam.Create([1]) | beam.Map(abs)
    return numbers | beam.Map(lambda _, side: side, beam.pvalue.AsList(numbers))
