# `uv run --group docs mkdocs serve` shows the manual, and `mkdocs build --strict` writes it to site/.
site_name: jaxattn
site_description: Attention and its efficient alternatives in JAX, compared at equal compute

nav:
  - Home: index.md
  - Learn:
      - layers.md
      - your-own-model.md
      - decoding.md
      - tutorial.md
      - python.md
      - which-one.md
      - results.md
  - Experiments:
      - comparing.md
      - long-context-study.md
      - architectures.md
      - configuration.md
      - data.md
      - training.md
      - evaluating.md
      - published-models.md
      - sparse-attention.md
      - adding-a-mixer.md
  - Hardware:
      - backends.md
      - tuning.md
      - scaling.md
  - Reference:
      - ops.md
      - reference.md
  - For contributors:
      - code-map.md
      - kernels.md
not_in_nav: /source/
exclude_docs: |
  /*.py
  __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
hooks: [docs/hooks.py]
watch: [README.md, jaxattn]
extra_javascript: [https://cdn.jsdelivr.net/npm/mathjax@3/es5/tex-mml-chtml.js]

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:  # GitHub's way to write an equation
        - name: math
          class: arithmatex
          format: !!python/object/apply:pymdownx.arithmatex.arithmatex_fenced_format {kwds: {mode: generic}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/hooks.py:Doctests]
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            show_root_heading: true
            show_root_full_path: false
            show_overloads: false
            show_source: false
