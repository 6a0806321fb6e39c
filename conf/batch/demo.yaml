# The tiny sample (python -m flows.sample model=tiny) in three layouts.
interval: 1h
jobs:
  - {model: tiny, target: meta, target.tp: 2}
  - {model: tiny, target: megatron, target.tp: 2, target.pp: 2}
  - {model: tiny, target: megatron_dist, verify: logits}
