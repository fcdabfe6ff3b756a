site_name: lm
hooks: [scripts/site_hooks.py]
use_directory_urls: false
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions: [tables, pymdownx.superfences, {toc: {permalink: true}}]
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
nav:
  - Getting started:
      - Overview: README.md
      - docs/tour.md
      - docs/data.md
      - docs/configs.md
      - docs/runs.md
  - Guides:
      - Language models:
          - docs/tokenizers.md
          - docs/ngrams.md
          - docs/models.md
          - docs/scaling.md
      - Using a model:
          - docs/scoring.md
          - docs/decoding.md
          - docs/choosing.md
          - docs/serving.md
      - Other tasks:
          - docs/classifying.md
          - docs/tagging.md
          - docs/translating.md
          - docs/vectors.md
          - docs/retrieval.md
          - docs/answering.md
          - docs/pretraining.md
      - Public models:
          - docs/pretrained.md
          - docs/finetuning.md
          - docs/posttraining.md
          - docs/quantization.md
      - Experiments:
          - docs/study.md
          - docs/sweeps.md
          - docs/reports.md
          - docs/experiments.md
      - Going further:
          - docs/extending.md
          - docs/clusters.md
          - docs/performance.md
  - Reference:
      - docs/reference/commands.md
      - docs/reference/configs.md
      - docs/reference/api.md
      - docs/formats.md
      - docs/results.md
      - docs/results-pretrained.md
      - docs/results-tasks.md
      - CHANGELOG.md
  - Design:
      - docs/architecture.md
      - docs/textbook.md
      - CONTRIBUTING.md
