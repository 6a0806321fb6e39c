defaults: [phi3_mini_4k, _self_]
hidden_size: 5120
num_layers: 40
num_heads: 40
num_kv_heads: 10
ffn_size: 17920
