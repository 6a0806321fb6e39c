cron: "0 3 * * *"  # UTC; or interval: 6h
hooks:
  on_success: [python3, examples/nightly/after_export.py, my-org/sft]
jobs:
  - source.path: runs/sft/checkpoint-*
    source.on_nan: fail
    newest: 3
    target: hf
    output.path: exports/{name}
