defaults: [llama7b, _self_]
shards: 4
hidden_size: 6656
num_layers: 60
num_heads: 52
num_kv_heads: 52
ffn_size: 17920
