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
nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
      - The paper: paper.md
  - Guides:
      - Training and voting: training.md
      - Your own models: your-models.md
      - Deciding and promising: promise.md
      - Growing: growing.md
      - Deploying: deploy.md
      - Reports: reports.md
  - Reference:
      - Python API: api.md
      - Commands: commands.md
      - Methods: rules.md
      - Files: files.md
      - Limits: limits.md
      - Logic: logic.md
  - Results: results.md
