# `make docs` builds the site from this, with Zensical.
site_name: hostglobal
site_dir: build/site
theme:
  font: false  # so that the site loads nothing from elsewhere
  features: [content.code.copy, navigation.footer, navigation.tabs]
markdown_extensions:
  - pymdownx.superfences
  - tables
  - toc: {permalink: true, toc_depth: 3}
nav:
  - index.md
  - Tutorial:
      - tutorial/first-run.md
  - How-to guides:
      - how-to/sample-data.md
      - how-to/open-your-data.md
      - how-to/filter-and-split.md
      - how-to/tokenize-and-pack.md
      - how-to/start-at-once.md
      - how-to/fine-tune-on-chats.md
      - how-to/fine-tune-on-images.md
      - how-to/distill-a-teacher.md
      - how-to/mix-sources.md
      - how-to/batch-by-length.md
      - how-to/load-images.md
      - how-to/read-part-of-an-example.md
      - how-to/train-on-video-and-robots.md
      - how-to/wrap-an-iterator.md
      - how-to/save-and-resume.md
      - how-to/evaluate.md
      - how-to/steer-a-run.md
      - how-to/change-a-run.md
      - how-to/shape-batches.md
      - how-to/use-maxtext.md
      - how-to/use-axlearn.md
      - how-to/use-tunix.md
      - how-to/prepare-a-corpus.md
      - how-to/run-on-a-cluster.md
      - how-to/speed-up-input.md
      - how-to/look-into-a-step.md
      - how-to/test-on-real-hosts.md
  - Concepts:
      - concepts/global-arrays.md
      - concepts/order.md
      - concepts/rows.md
      - concepts/agreement.md
      - concepts/glossary.md
  - Reference:
      - reference/api.md
      - reference/partitions.md
      - reference/placements.md
      - reference/iterators.md
      - reference/loader.md
      - reference/workers.md
      - reference/padding.md
      - reference/checkpoints.md
      - reference/results.md
      - reference/sources.md
      - reference/formats.md
      - reference/json-and-tables.md
      - reference/stores.md
      - reference/cache.md
      - reference/views.md
      - reference/mixes.md
      - reference/waves.md
      - reference/schedules.md
      - reference/steering.md
      - reference/text.md
      - reference/chats.md
      - reference/chat-templates.md
      - reference/configuration.md
      - reference/commands.md
      - reference/errors.md
      - reference/clusters.md
      - reference/trainers.md
      - reference/other-libraries.md
      - reference/performance.md
      - reference/architecture.md
