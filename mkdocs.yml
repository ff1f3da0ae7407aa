# The manual. `scripts/docs` builds it into build/manual; docs/development.md says more.
site_name: pyacrl
site_description: On-policy actor-critic reinforcement learning with a C++/CUDA core
site_dir: build/manual
use_directory_urls: false  # so that the pages open from disk
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /source/

theme:
  name: material
  font: false  # which would come from another host
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.top]
  palette:
    primary: blue grey
    accent: deep orange
extra:
  generator: false
extra_css: [theme/manual.css]

markdown_extensions:
  - pymdownx.arithmatex:
      generic: true
  - pymdownx.highlight:
      pygments_lang_class: true
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

hooks:
  - scripts/manual/command_help.py
  - scripts/manual/equations.py
  - scripts/manual/offline.py
  - scripts/manual/source_links.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            filters: ["!^_"]
            heading_level: 2
            inherited_members: true
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_attribute_values: false
            show_root_heading: true
            show_source: false

nav:
  - Start here:
      - Overview: index.md
      - install.md
      - Tutorial: tutorial.md
      - not-learning.md
  - Training:
      - training.md
      - presets.md
      - evaluation.md
      - metrics.md
      - runs.md
      - steering.md
      - sweeps.md
      - populations.md
      - command-line.md
  - Envs:
      - own-envs.md
      - masks.md
      - compiled-envs.md
      - workers.md
      - vector-envs.md
      - own-cpp-env.md
      - environments.md
      - atari.md
      - players.md
  - Networks:
      - networks.md
      - memory.md
      - own-modules.md
  - Saving and deploying:
      - checkpoints.md
      - serving.md
      - export.md
  - Hardware:
      - gpu.md
      - distributed.md
  - In code that you have:
      - stable-baselines3.md
      - gymnasium.md
      - cleanrl.md
      - rollouts.md
      - algorithms/weights-and-losses.md
      - rlhf.md
  - Algorithms:
      - algorithms/index.md
      - algorithms/ppo.md
      - algorithms/a2c.md
      - algorithms/a3c.md
      - algorithms/trpo.md
      - algorithms/npg.md
      - algorithms/reinforce.md
      - algorithms/vpg.md
  - Measurements:
      - speed.md
      - gpu-speed.md
      - scores.md
  - Reference:
      - settings.md
      - reference/commands.md
      - reference/agents.md
      - reference/results.md
      - reference/policies.md
      - reference/envs.md
      - reference/rollouts.md
      - reference/subclassing.md
      - reference/drop-ins.md
      - checkpoint-format.md
  - The project:
      - architecture.md
      - development.md
      - gpu-testing.md
      - Changelog: source/CHANGELOG.md
