site_name: aioleader
site_description: Leader election for asyncio on Kubernetes Leases
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false
            filters: ["!^_"]
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, tables, { toc: { permalink: true } }]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - Using it:
      - elections.md
      - jobs.md
      - guarantees.md
      - timings.md
      - fencing.md
      - sync-code.md
      - backends.md
      - kubernetes-credentials.md
      - fastapi.md
      - observability.md
      - testing.md
      - cli.md
      - troubleshooting.md
      - migrating.md
  - Components:
      - leader-label.md
      - heartbeat.md
      - upstream.md
  - api.md
  - Maintaining it:
      - protocol.md
      - architecture.md
      - benchmarks.md
      - contributing.md
