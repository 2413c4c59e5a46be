"""The examples that CI does not run, each known by its page and some of its words."""

from tests.e2e.docs.manual import examples

# These need Ray or Stable-Baselines3. A test in tests/e2e/peers takes each by its name here.
UNDER_PEERS = {
    "marwil_buffer": ("docs/exporting.md", "class WholeEpisodes"),
    "subprocesses": ("docs/live-recording.md", "SubprocVecEnv"),
    "sb3_callback": ("docs/live-recording.md", "sb3_recorder"),
    "sac": ("docs/policies.md", "sac.zip"),
    "checkpoint": ("docs/rllib.md", "./checkpoint_"),
    "callback": ("docs/rllib.md", "rllib_recorder"),
    "bc": ("docs/rllib.md", "BCConfig"),
}

NOT_RUN = {
    ("README.md", "make demo"): "Installs packages. tests/e2e/test_examples.py runs the demo.",
    ("README.md", "make test"): "Runs these tests.",
    ("docs/tutorial.md", "pip install"): "Installs packages.",
    ("README.md", "pip install"): "Installs packages.",
    ("docs/architecture.md", "--Rollout--"): "A diagram.",
    ("docs/architecture.md", "Estimator("): "An excerpt of the registry.",
    ("docs/benchmarks.md", "make bench"): "Installs the peers, and needs an idle machine.",
    ("docs/dataflow.md", "pip install"): "Installs packages.",
    ("docs/dataflow.md", "--runner=DataflowRunner"): "Submits a job to Google's service.",
    ("docs/dataflow.md", "terraform "): "Needs Terraform and a Google project.",
    ("docs/dataflow.md", "from airflow"): "Needs Airflow. `make test-templates` parses its request.",
    ("docs/runners.md", "dask scheduler"): "Takes a fixed port. The page runs on the tests' own cluster.",
    ("docs/runners.md", "dask worker"): "Joins that scheduler.",
    ("docs/runners.md", "pip install"): "Installs packages.",
    ("docs/storage.md", "NoncurrentVersionExpiration"): "A rule for a bucket, which the storage tests apply.",
}


def is_listed(example):
    return any(example.matches(*key) for key in [*NOT_RUN, *UNDER_PEERS.values()])


def peer_example(name):
    page, fragment = UNDER_PEERS[name]
    (text,) = [each.text for each in examples(page) if fragment in each.text]
    return text
