defaults: [llama7b, _self_]
shards: 2
hidden_size: 5120
num_layers: 40
num_heads: 40
num_kv_heads: 40
ffn_size: 13824
