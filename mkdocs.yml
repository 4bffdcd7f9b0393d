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
  - Start:
      - tutorial.md
      - promise.md
      - migration.md
  - Train:
      - api.md
      - data.md
      - losses.md
      - optimizers.md
      - models.md
      - large-models.md
      - chat.md
  - Run:
      - launching.md
      - checkpoints.md
      - long-runs.md
  - Inspect:
      - logging.md
      - debugging.md
      - report.md
      - verify.md
  - Look up:
      - reference.md
      - checks.md
      - messages.md
      - performance.md
  - Contribute:
      - contributing.md
      - development.md
