# What `make test-all` leaves out for time: the slow drills, all the tests of shared/ without the example,
# and the commands as the image runs them.
name: drills

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  drills:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        relay-mode: [poll, cdc]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: make .venv/installed
      - run: .venv/bin/orderflow drill --relay-mode ${{ matrix.relay-mode }}
      - if: failure()
        uses: actions/upload-artifact@v7
        with:
          name: logs-${{ matrix.relay-mode }}
          path: /tmp/orderflow-logs-*

  removal:
    runs-on: ubuntu-24.04
    timeout-minutes: 35
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: make test-removal

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      # Ubuntu otherwise denies bubblewrap its user namespace.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make test-image
