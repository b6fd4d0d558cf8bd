site_name: edgemake
site_description: A build system for on-device models
strict: true
use_directory_urls: false
hooks: [docs/tools/site_pages.py]
exclude_docs: /tools/
extra_css: [site.css]
theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
plugins: [search]
markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start: index.md
  - Build a model:
      - guides/chat.md
      - guides/fine-tune.md
      - guides/tool-calls.md
      - guides/search.md
      - guides/classify-text.md
      - guides/speech.md
      - guides/photos.md
      - guides/image-questions.md
      - guides/own-module.md
  - Make it small and good:
      - guides/quantization.md
      - guides/vocabulary.md
      - guides/evaluation.md
      - guides/sweeps.md
      - guides/devices.md
  - Ship it:
      - guides/apps.md
      - guides/backends.md
      - guides/flat-files.md
      - guides/inspect.md
      - guides/releases.md
  - Fit it into your work:
      - guides/python.md
      - guides/cache.md
      - guides/import.md
      - guides/plugins.md
  - Reference:
      - reference/commands.md
      - reference/recipe-keys.md
      - reference/recipes.md
      - reference/metrics.md
      - reference/python-api.md
      - reference/sources.md
      - reference/checkpoints.md
      - reference/tokenizers.md
      - reference/artifact.md
      - reference/verification.md
      - reference/benchmarks.md
      - reference/glossary.md
      - CHANGELOG.md
  - Design:
      - design/architecture.md
      - design/families.md
      - design/operations.md
      - design/plugins.md
      - design/quantization.md
      - design/contributing.md
