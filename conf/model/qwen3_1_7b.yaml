defaults: [qwen3_4b, _self_]
hidden_size: 2048
num_layers: 28
num_heads: 16
ffn_size: 6144
