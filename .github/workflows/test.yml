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
  # The matrix comes from patches/pins: the main pin, its slow tests, and each
  # other release.
  plan:
    runs-on: ubuntu-24.04
    outputs:
      options: ${{ steps.pins.outputs.options }}
    steps:
      - uses: actions/checkout@v4
      - id: pins
        run: |
          options=$(awk '/^[0-9]/ && seen++ { printf ", \"--pin %s\"", $1 }' patches/pins)
          echo "options=[\"\", \"--slow\"$options]" >> "$GITHUB_OUTPUT"

  test:
    needs: plan
    strategy:
      fail-fast: false
      matrix:
        options: ${{ fromJSON(needs.plan.outputs.options) }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # The upgrade tests run released versions from git's history.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/kvpatch/sdists
            ~/.cache/kvpatch/kernels
          key: kvpatch${{ matrix.options }}-${{ hashFiles('patches/pins', 'scripts/rig/kernels.py', 'scripts/rig/bootstrap.py') }}
      - run: scripts/test ${{ matrix.options }}
