defaults: [llama3_2_1b, _self_]
hidden_size: 3072
num_layers: 28
num_heads: 24
num_kv_heads: 8
ffn_size: 8192
