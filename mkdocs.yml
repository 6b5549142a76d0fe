site_name: Shardkeep
site_dir: build/site
# So that the site also works when it is opened from the disk.
use_directory_urls: false
strict: true
hooks: [tools/manual/site_hooks.py]
not_in_nav: /source/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette: {primary: blue grey, accent: blue}
extra_css: [site.css]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - sane_lists
  - toc: {permalink: true}

nav:
  - Home: index.md
  - install.md
  - Tutorial: tutorial.md
  - troubleshooting.md
  - performance.md
  - Guides:
      - guides/accelerate.md
      - guides/trainer.md
      - guides/diffusers.md
      - guides/lightning.md
      - guides/own-loop.md
      - guides/dcp.md
      - guides/parallelism.md
      - guides/cpp.md
      - guides/moving.md
      - guides/cluster.md
      - guides/doctor.md
      - guides/strategy.md
  - Recipes:
      - recipes/torchtitan.md
      - recipes/ray.md
  - Reference:
      - reference/python.md
      - reference/cli.md
      - reference/configuration.md
      - reference/support.md
      - reference/state.md
      - reference/saving.md
      - reference/loading.md
      - Frameworks: reference/frameworks.md
      - Lightning: reference/lightning.md
      - Parallel layouts: reference/parallelism.md
      - reference/run-directory.md
      - reference/buckets.md
      - reference/preemption.md
      - Importing: reference/import.md
      - Sharding: reference/sharding.md
      - reference/gpu.md
      - Other engines: reference/extend.md
      - reference/libtorch.md
      - reference/c-api.md
      - reference/plugin-api.md
      - reference/store-api.md
      - The format: reference/format.md
  - Internals:
      - internals/architecture.md
      - internals/commit.md
      - internals/buckets.md
      - internals/gate.md
      - internals/trust.md
      - internals/testing.md
      - contributing.md
