# Zensical builds the site from this file.
site_name: aioleader
site_description: Leader election for asyncio on Kubernetes Leases
theme:
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, sane_lists, tables, { toc: { permalink: true } }]
validation:
  invalid_links: true
  invalid_link_anchors: true
nav:
  - index.md
  - Guide:
      - guide/start.md
      - guide/jobs.md
      - guide/schedules.md
      - guide/tenants.md
      - guide/locks.md
      - guide/web.md
      - guide/fencing.md
      - guide/deploy.md
      - guide/outages.md
      - guide/operate.md
      - guide/testing.md
  - Reference:
      - api.md
      - cli.md
      - troubleshooting.md
      - guarantees.md
      - elections.md
      - schedules.md
      - shards.md
      - fencing.md
      - timings.md
      - backends.md
      - fastapi.md
      - recipes.md
      - observability.md
      - components.md
  - Maintaining it:
      - protocol.md
      - architecture.md
      - benchmarks.md
      - contributing.md
