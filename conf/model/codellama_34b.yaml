defaults: [llama2_7b, _self_]
shards: 4
hidden_size: 8192
num_layers: 48
num_heads: 64
num_kv_heads: 8
ffn_size: 22016
rope_theta: 1000000
context_length: 16384
