name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - servers: newest
            python: "3.15"
          # CDC needs PostgreSQL 15.
          - servers: oldest
            python: "3.11"
            args: -k 'not cdc'
    env:
      ORDERFLOW_SERVER_VERSIONS: ${{ matrix.servers }}
      ARGS: ${{ matrix.args }}
    steps:
      - uses: actions/checkout@v7
        with:
          # The upgrade tests run the code of earlier releases.
          fetch-depth: 0
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - run: make test-all
