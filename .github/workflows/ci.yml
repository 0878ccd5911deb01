name: CI

on:
  push:
  pull_request:
  schedule:
    - cron: "17 5 * * 1"  # weekly, to meet new releases of torch and the extras

permissions:
  contents: read

jobs:
  make:
    strategy:
      fail-fast: false
      matrix:
        target: [lint test, test-slow, test-versions, test-peers]
    name: make ${{ matrix.target }}
    runs-on: ubuntu-latest
    timeout-minutes: 90
    env:
      # CPU builds of torch. Two CUDA builds would not fit on the runner's disk.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make ${{ matrix.target }}
