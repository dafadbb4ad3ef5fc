site_name: lightning-latents
site_dir: build/docs
strict: true
use_directory_urls: false # so that the site can be read from disk

theme:
  name: readthedocs
  highlightjs: false

nav:
  - Getting started:
      - Overview: index.md
      - Your first run: getting-started.md
      - demo.md
  - How-to:
      - migrating.md
      - resume.md
      - steering.md
      - rows.md
      - launchers.md
      - other-trainers.md
      - uneven.md
      - packing.md
      - recipes.md
      - writing.md
      - precompute-a-corpus.md
      - remote.md
  - Reference:
      - loader.md
      - sources.md
      - formats.md
      - mds-and-litdata.md
      - transforms.md
      - tools.md
      - api.md
      - performance.md
      - changelog.md
  - Internals:
      - architecture.md
      - order.md
      - development.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks:
  - scripts/docs_links.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
