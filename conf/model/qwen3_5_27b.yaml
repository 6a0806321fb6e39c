defaults: [qwen3_5_9b, _self_]
hidden_size: 5120
num_layers: 64
num_heads: 24
delta_value_heads: 48
ffn_size: 17408
