# Zensical builds the site from this file.
site_name: aioleader
site_description: Leader election for asyncio on Kubernetes Leases
theme:
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, tables, { toc: { permalink: true } }]
validation:
  invalid_links: true
  invalid_link_anchors: true
nav:
  - index.md
  - tutorial.md
  - Using it:
      - elections.md
      - locks.md
      - jobs.md
      - shards.md
      - guarantees.md
      - timings.md
      - fencing.md
      - sync-code.md
      - backends.md
      - fastapi.md
      - recipes.md
      - components.md
      - observability.md
      - testing.md
      - cli.md
      - troubleshooting.md
      - migrating.md
  - api.md
  - Maintaining it:
      - protocol.md
      - architecture.md
      - benchmarks.md
      - contributing.md
