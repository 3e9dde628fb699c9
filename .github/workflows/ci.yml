name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    # `.ci/run` installs Debian's chromium as root. On Ubuntu that package is only a snap.
    container:
      image: python:3.11-bookworm
      options: --shm-size=2g # for Ray, Chromium and torch's workers
    env:
      HF_HUB_DISABLE_TELEMETRY: "1"
      RAY_USAGE_STATS_ENABLED: "0"
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - name: Install micromamba, which fetches llama.cpp and Ollama
        uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
          generate-run-shell: false

      - name: Install the CPU build of torch
        run: |
          python3 -m venv .venv
          .venv/bin/pip install --quiet --no-deps --constraint constraints.txt \
            --index-url https://download.pytorch.org/whl/cpu torch

      - name: Lint and test
        run: .ci/run

  ports:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - target: test-hosts
            packages: iproute2
            options: --privileged # to make network and mount namespaces
          - target: test-lowest
          - target: test-windows
            packages: wine wine64 binutils-mingw-w64-x86-64
    container:
      image: python:3.11-bookworm
      options: --shm-size=2g ${{ matrix.options }}
    env:
      HF_HUB_DISABLE_TELEMETRY: "1"
      RAY_USAGE_STATS_ENABLED: "0"
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - name: Install Debian's packages
        if: matrix.packages
        run: |
          apt-get update
          apt-get install --yes --no-install-recommends ${{ matrix.packages }}

      - name: Install micromamba, which fetches Windows' Python
        if: matrix.target == 'test-windows'
        uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
          generate-run-shell: false

      - name: Install the CPU build of torch
        run: |
          python3 -m venv .venv
          .venv/bin/pip install --quiet --no-deps --constraint constraints.txt \
            --index-url https://download.pytorch.org/whl/cpu torch

      - name: Test
        run: make ${{ matrix.target }}
