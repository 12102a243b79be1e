# The checkout's own tools, so that a commit meets the same versions as CI. `make dev` installs them.
default_install_hook_types: [pre-commit, pre-push]
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
        stages: [pre-commit]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
        stages: [pre-commit]
      - id: clang-format
        name: clang-format
        entry: .venv/bin/clang-format --style=file:kernels/cpu/native/.clang-format -i
        language: system
        types: [c++]
        stages: [pre-commit]
      - id: lint
        name: make lint
        entry: make lint
        language: system
        pass_filenames: false
        stages: [pre-push]
