# Fails, and so tells the maintainers, once vLLM has a release with no series.
# The log says how far the main pin's series carries over.
name: upstream

on:
  schedule:
    - cron: "17 5 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  newest:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - id: new
        name: Find a release that has no series
        run: |
          version=$(pip index versions vllm | sed -n 's/^vllm (\(.*\))$/\1/p')
          test -n "$version"
          if cut -d' ' -f1 patches/pins | grep -qxF "$version"; then version=; fi
          echo "version=$version" >> "$GITHUB_OUTPUT"
      - if: steps.new.outputs.version
        name: Rebase the series, and judge it
        env:
          VERSION: ${{ steps.new.outputs.version }}
        run: |
          echo "::error::vLLM $VERSION has no series: see docs/maintaining.md"
          scripts/test --upstream --version  # Sets up the environment.
          python=~/.cache/kvpatch/venv/bin/python
          PYTHONPATH=scripts $python -m kvpatch rebase "$VERSION"
          scripts/test --rebased "$VERSION"
          exit 1
