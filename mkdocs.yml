# Zensical's settings. `make docs` gathers the pages in docs_dir, laid out as in the repository.
site_name: flowpop
docs_dir: build/manual
use_directory_urls: false

validation:
  invalid_links: true
  invalid_link_anchors: true

nav:
  - Start:
      - Overview: README.md
      - The ideas: docs/ideas.md
      - Tutorial: docs/tutorial.md
  - Guides:
      - Spins and correlations: docs/guides/spins.md
      - Two populations: docs/guides/populations.md
      - Formation channels: docs/guides/channels.md
      - Marginal events from triggers: docs/guides/marginal.md
      - The Hubble constant: docs/cosmology.md
      - A binned model: docs/binned.md
      - Moving from gwpopulation: docs/migrating.md
      - Example analyses: examples/README.md
  - Reference:
      - Configuration: docs/configuration.md
      - Data: docs/data.md
      - Models: docs/models.md
      - Populations from simulations: docs/synthesis.md
      - p_astro: docs/pastro.md
      - Results: docs/results.md
      - Simulation: docs/simulation.md
      - Likelihood: docs/method.md
      - Samplers: docs/samplers.md
      - Emulators: docs/emulators.md
      - Monte Carlo noise: docs/noise.md
      - Validation: docs/validation.md
      - Performance: docs/performance.md
  - API:
      - Commands: docs/reference/commands.md
      - Analyses: docs/reference/analysis.md
      - Settings: docs/reference/settings.md
      - Data and readers: docs/reference/data.md
      - Models and priors: docs/reference/models.md
      - p_astro and emulators: docs/reference/networks.md
      - Results: docs/reference/results.md
      - Plots: docs/reference/plots.md
  - Maintainers:
      - Architecture: docs/architecture.md
      - Extending flowpop: docs/extending.md
      - Changelog: CHANGELOG.md

theme:
  variant: classic
  font: false
  features: [navigation.tabs, navigation.footer, content.code.copy, search.highlight]

extra:
  polyfills: [docs/tools/iframe-worker.js]

markdown_extensions:
  - admonition
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 4 }

plugins:
  - search
  - offline  # Search works when the pages are opened as files.
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            docstring_options: { warn_missing_types: false, returns_multiple_items: false }
            filters: ["!^_", "!^model_config$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_labels: false
            show_source: false
            show_symbol_type_heading: true
