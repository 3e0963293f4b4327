# The manual as a site: `mkdocs serve` shows it, and `mkdocs build --strict` checks it.
site_name: epistore
hooks: [docs/hooks.py]
extra_css: [site.css]
exclude_docs: "*.py\n__pycache__/"

theme:
  name: material
  font: false  # web fonts would come from the network
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The anchors that GitHub makes, so that a link works in the repository too.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search:
      separator: '[\s\-.,:=()/"`]+'  # so that "windows" finds `Store.windows`
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            heading_level: 3
            inherited_members: true
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 88
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
  - Guides:
      - Get data in: [ingest.md, choosing.md, video.md, recording.md]
      - Clean it: [inspect.md, view.md, labels.md, stores.md]
      - Train: [training.md, loading.md, jax.md, sampling.md, sequences.md, performance.md]
      - Run the policy: [robot.md]
      - Keep your training code: [lerobot.md, migrating.md]
      - Grow past one machine: [scale.md, remote.md, ray.md]
  - Formats:
      - sources/lerobot.md
      - sources/rlds.md
      - sources/mcap.md
      - sources/hdf5.md
      - sources/replay-buffer.md
      - sources/pusht.md
      - sources/minari.md
      - sources/rllib.md
      - sources/trajectories.md
      - sources/maze.md
      - sources/npz.md
      - sources/recorders.md
      - sources/tables.md
      - sources/text.md
  - Reference:
      - api.md
      - commands.md
      - checks.md
      - format.md
      - figures.md
      - examples.md
      - CHANGELOG.md
      - contributing.md
