defaults: [gemma3_4b, _self_]
hidden_size: 3840
num_layers: 48
num_heads: 16
num_kv_heads: 8
ffn_size: 15360
