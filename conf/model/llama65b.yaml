defaults: [llama7b, _self_]
shards: 8
hidden_size: 8192
num_layers: 80
num_heads: 64
num_kv_heads: 64
ffn_size: 22016
norm_eps: 1.0e-5
