defaults: [qwen3_8b, _self_]
hidden_size: 5120
num_layers: 40
num_heads: 40
ffn_size: 17408
