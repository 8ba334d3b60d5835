site_name: jsoftmin
strict: true
use_directory_urls: false # The site opens from disk, with no server.
hooks: [docs/mkdocs_hooks.py]
watch: [README.md, jsoftmin]

# Paths start at the repository's root. The hooks add a reference page for each public module.
nav:
  - Home: README.md
  - Start:
      - docs/choosing.md
      - docs/recipes.md
      - docs/migrating.md
      - docs/behaviour.md
      - docs/guarantees.md
  - Topics:
      - docs/layers.md
      - docs/optax.md
      - docs/scaling.md
      - docs/batches.md
      - docs/pairwise.md
      - docs/segments.md
      - docs/online.md
      - docs/rl.md
      - docs/experts.md
  - Background:
      - docs/paper.md
      - docs/reproduction.md
      - docs/benchmarks.md
      - docs/architecture.md
      - docs/testing.md
      - CHANGELOG.md
  - Reference:
      - docs/reference.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.betterem: { smart_enable: all } # The star of λ* starts no emphasis.
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } # As Git hosts do.

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
            docstring_section_style: list
            extensions: [unpack_typeddict]
            filters: ["!^_", "^__call__$"]
            heading_level: 1
            inherited_members: true
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            summary: { classes: true, functions: true }
