site_name: logifold
use_directory_urls: false # so that the pages open from disk, with no server
theme:
  name: readthedocs
  highlightjs: false # it would be loaded from another host
extra_css: [theme/manual.css]
hooks: [docs/theme/repository_links.py]
exclude_docs: |
  theme/*.py
  __pycache__/
not_in_nav: /repository/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
            docstring_options: {warn_missing_types: false}
nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
      - Glossary: glossary.md
  - Guides:
      - Training and voting: training.md
      - More from one run: one-run.md
      - Folds and submissions: folds.md
      - Your metric and costs: deciding.md
      - Your own models: your-models.md
      - Saved outputs: pools.md
      - The promise: promise.md
      - Growing: growing.md
      - Deploying: deploy.md
      - After deployment: after-deployment.md
      - Reports: reports.md
      - Weights & Biases: wandb.md
      - Logic: logic.md
  - Reference:
      - Commands: commands.md
      - Python API: api.md
      - Voting rules: rules.md
      - Data and networks: data-and-networks.md
      - The society on disk: format.md
      - Limits: limits.md
      - Architecture: architecture.md
  - Measurements:
      - The paper's experiments: paper.md
      - Speed and memory: speed.md
