defaults: [gemma3_4b, _self_]
hidden_size: 5376
num_layers: 62
num_heads: 32
num_kv_heads: 16
head_dim: 128
query_scalar: 168
ffn_size: 21504
