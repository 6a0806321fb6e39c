defaults: [qwen3_5_4b, _self_]
hidden_size: 2048
num_layers: 24
num_heads: 8
num_kv_heads: 2
delta_value_heads: 16
ffn_size: 6144
