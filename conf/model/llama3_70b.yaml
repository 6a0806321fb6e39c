defaults: [llama3_8b, _self_]
shards: 8
hidden_size: 8192
num_layers: 80
num_heads: 64
num_kv_heads: 8
ffn_size: 28672
