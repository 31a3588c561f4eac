# A patch's context lines end in spaces, so no hook may rewrite a patch.
exclude: ^(patches/.*\.patch$|vllm/|tests/v1/)

repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: python
        additional_dependencies: [ruff==0.17.8]
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: python
        additional_dependencies: [ruff==0.17.8]
        types: [python]
      - id: lint
        name: mypy, the patches' lines, and export is up to date
        entry: scripts/test --stage lint
        language: system
        pass_filenames: false
        always_run: true
        stages: [pre-push]
