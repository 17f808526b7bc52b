name: checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  nox:
    name: ${{ matrix.session }} on ${{ matrix.python }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11"]
        session: [lint, tests, docs, oldest_kubernetes, lowest, released, mutants, postgres, alerts]
        include:
          - { python: "3.12", session: tests }
          - { python: "3.13", session: tests }
          - { python: "3.14", session: tests }
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # `released` installs a commit from the history.
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - if: matrix.session == 'postgres' || matrix.session == 'alerts'
        run: sudo apt-get update && sudo apt-get install -y --no-install-recommends pgbouncer prometheus
      - run: pip install nox
      - run: nox -s ${{ matrix.session }}
