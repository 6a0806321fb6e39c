defaults: [llama3_1_70b, _self_]
hidden_size: 16384
num_layers: 126
num_heads: 128
num_kv_heads: 8
ffn_size: 53248
