# Builds the command and the Python package for each system, tries them, and keeps them as artifacts.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          # The older Ubuntu gives binaries that need an older glibc.
          - { runner: ubuntu-22.04, target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-22.04-arm, target: aarch64-unknown-linux-gnu }
          - { runner: macos-15, target: aarch64-apple-darwin }
          - { runner: windows-2025, target: x86_64-pc-windows-msvc }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"

      - name: Build and try the command
        run: |
          rustup update stable
          cargo install --locked --path . --root command
          command/bin/microscale quantize fixtures/models/llama by-command
          command/bin/microscale check by-command
          cp LICENSE-APACHE LICENSE-MIT README.md command/bin
          # An archive keeps the permission to run, which an artifact drops.
          tar -czf microscale-${{ matrix.target }}.tar.gz -C command/bin .

      - name: Build the wheel
        uses: PyO3/maturin-action@v1
        with:
          target: ${{ matrix.target }}
          manylinux: "2_28"
          args: --release --out dist
      - name: Try the wheel
        run: |
          python -m pip install dist/*.whl
          python -m microscale quantize fixtures/models/llama by-wheel
          cmp by-command/model.safetensors by-wheel/model.safetensors

      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: |
            microscale-*.tar.gz
            dist/*.whl
