name: test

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
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/kvpatch/sdists
            ~/.cache/kvpatch/kernels
          key: kvpatch-${{ hashFiles('patches/pins', 'scripts/rig/kernels.py', 'scripts/rig/bootstrap.py') }}
      - run: scripts/test
