name: model

on:
  push:
    branches: [main]
    paths: [model/**]
  pull_request:
    paths: [model/**]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  model:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v7
      - run: sudo apt-get update && sudo apt-get install --yes --no-install-recommends spin
      - run: make model
