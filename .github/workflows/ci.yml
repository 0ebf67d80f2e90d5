name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
        with:
          # The API is checked against the commit of the last release.
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # It brings llama.cpp, and the oldest supported Rust.
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run
