defaults:
  - schema
  - model: auto
  - source: auto
  - target: hf
  - runner: threads
  - _self_
