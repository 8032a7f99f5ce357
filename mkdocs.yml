site_name: sw-lightning
site_dir: build/site
use_directory_urls: false
exclude_docs: "*.py"
hooks: [docs/package_layout.py]
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions: [tables, pymdownx.superfences, {toc: {permalink: true}}]
validation: {omitted_files: warn, anchors: warn, unrecognized_links: warn}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_root_heading: true
            heading_level: 1
            separate_signature: true
            show_signature_annotations: true
            merge_init_into_class: true
            docstring_section_style: list
            filters: ["!^_"]
nav:
  - Start: index.md
  - Tutorials:
      - tutorials/translate.md
      - tutorials/callbacks.md
      - tutorials/cifar.md
      - tutorials/ranking.md
      - tutorials/compare.md
      - tutorials/harmonize.md
  - How to:
      - how-to/runs.md
      - how-to/python.md
      - how-to/identity.md
      - how-to/conditions.md
      - how-to/data.md
      - how-to/tables.md
      - how-to/pictures.md
      - how-to/callback.md
      - how-to/loss.md
      - how-to/other-losses.md
      - how-to/modules.md
      - how-to/slicers.md
      - how-to/flows.md
      - how-to/datasets.md
      - how-to/devices.md
      - upgrading.md
  - Understand:
      - concepts.md
      - contributing.md
  - Results:
      - Overview: results.md
      - results/maps.md
      - results/identity.md
      - results/callbacks.md
      - results/loss.md
      - results/devices.md
      - results/rates.md
      - results/comparing.md
  - API reference:
      - estimators: reference/estimators.md
      - loss: reference/loss.md
      - slicers: reference/slicers.md
      - modules: reference/modules.md
      - maps: reference/maps.md
      - stages: reference/stages.md
      - fitting: reference/fitting.md
      - callbacks: reference/callbacks.md
      - rates: reference/rates.md
      - metrics: reference/metrics.md
      - labelled: reference/labelled.md
      - trained: reference/trained.md
      - files: reference/files.md
      - datamodules: reference/datamodules.md
      - settings: reference/settings.md
      - reports: reference/reports.md
      - comparison: reference/comparison.md
      - harmonize: reference/harmonize.md
      - tables: reference/tables.md
      - pictures: reference/pictures.md
      - color: reference/color.md
      - transport: reference/transport.md
      - theory: reference/theory.md
      - busemann: reference/busemann.md
