site_name: jmjax
site_description: Joint models of longitudinal markers and event times
theme: readthedocs
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
hooks: [scripts/site_hooks.py]
markdown_extensions: [pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            inherited_members: true
            heading_level: 3
            docstring_options: {warnings: false}

nav:
  - Start:
      - index.md
      - tutorial.md
      - choosing.md
      - from-r.md
  - Writing a model:
      - formulas.md
      - data.md
      - families.md
      - markers.md
      - trajectories.md
      - nonlinear.md
      - serial.md
      - functional.md
      - associations.md
      - baselines.md
      - events.md
      - classes.md
      - distributions.md
      - latent-states.md
      - lesions.md
      - centres.md
  - Fitting it:
      - fitting.md
      - sampling.md
      - priors.md
      - comparing.md
      - checking.md
      - comparators.md
  - Using it:
      - predicting.md
      - population.md
      - validating.md
      - saving.md
      - simulating.md
      - studies.md
      - power.md
  - At scale:
      - large.md
      - many-markers.md
      - devices.md
      - clusters.md
  - Reference:
      - api.md
      - cli.md
      - backend.md
      - model.md
      - benchmarks.md
  - The code:
      - architecture.md
      - contributing.md
