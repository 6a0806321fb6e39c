defaults: [qwen3_8b, _self_]
hidden_size: 5120
num_layers: 64
num_heads: 64
ffn_size: 25600
