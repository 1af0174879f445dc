site_name: trainhooks
site_dir: build/site
use_directory_urls: false  # so that the site can be read from a folder
strict: true
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
theme:
  name: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Getting started:
      - getting-started.md
      - migration.md
      - writing-a-plugin.md
      - glossary.md
  - Recipes:
      - recipes/lightning-cli.md
      - recipes/monai.md
      - recipes/transformers.md
      - recipes/ema.md
      - recipes/pretraining.md
      - recipes/changing-course.md
      - recipes/own-loop.md
      - recipes/k-fold.md
      - recipes/slurm.md
      - recipes/hydra-optuna.md
      - recipes/ray-train.md
  - Reference:
      - hooks.md
      - acting.md
      - artifacts.md
      - configuration.md
      - adapters.md
      - lightning.md
      - resume.md
      - distributed.md
      - trackers.md
      - comet.md
      - journal.md
      - jobs.md
      - run.md
      - cli.md
      - guards.md
      - monitoring.md
      - gc.md
      - huggingface.md
      - streams.md
      - mixing.md
      - writing-a-source.md
      - writing-an-adapter.md
      - api.md
      - performance.md
      - stability.md
      - formats.md
      - architecture.md
