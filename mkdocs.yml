site_name: Rollbeam
site_dir: build/site
strict: true
use_directory_urls: false  # So the pages also open from disk.
theme:
  name: readthedocs
  highlightjs: false  # It would be fetched from another host.
hooks: [docs/tools/hooks.py]
exclude_docs: tools/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Rollbeam: index.md
  - tutorial.md
  - concepts.md
  - Recording: [recording.md, live-recording.md, training.md, policies.md, rllib.md]
  - Converting: [converting.md, tables.md, layouts.md, exporting.md]
  - Using a dataset: [reports.md, selecting.md, loading.md, editing.md, maintenance.md, api.md]
  - Evaluating: [evaluation.md, verdicts.md, long-episodes.md, fitted-models.md]
  - Running elsewhere: [storage.md, assembling.md, streams.md, dataflow.md, runners.md]
  - Formats:
      - formats/lerobot.md
      - formats/rlds.md
      - formats/minari.md
      - formats/arrays.md
      - formats/rllib.md
      - formats/plugins.md
  - Reference: [commands.md, functions.md, results.md, dataset-format.md, changelog.md]
  - Internals: [architecture.md, exactly-once.md, benchmarks.md, scale.md, evaluation-checks.md]
