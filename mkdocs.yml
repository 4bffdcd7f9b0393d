site_name: disttrain
site_dir: build/site
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]

markdown_extensions:
  - admonition
  - tables
  - pymdownx.superfences
  - toc: {permalink: true}

hooks: [tools/messages.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [tools/docstrings.py]
            docstring_section_style: list
            heading_level: 3
            inherited_members: true
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - tutorial.md
  - How to:
      - how-to/fine-tune.md
      - how-to/contrastive.md
      - how-to/clusters.md
      - how-to/find-a-nan.md
      - how-to/go-faster.md
      - migration.md
      - debugging.md
      - examples.md
  - promise.md
  - Reference:
      - reference.md
      - messages.md
      - api.md
      - checks.md
      - losses.md
      - optimizers.md
      - models.md
      - fsdp.md
      - transformers.md
      - large-models.md
      - launching.md
      - devices.md
      - doctor.md
      - logging.md
      - guards.md
      - report.md
      - checkpoints.md
      - long-runs.md
      - stores.md
      - verify.md
      - performance.md
  - Project:
      - contributing.md
      - development.md
