# The first release, not 2507.
defaults: [qwen3_30b_a3b, _self_]
hidden_size: 4096
num_layers: 94
num_heads: 64
ffn_size: 1536
