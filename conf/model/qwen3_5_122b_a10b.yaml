defaults: [qwen3_5_35b_a3b, _self_]
hidden_size: 3072
num_layers: 48
num_heads: 32
delta_value_heads: 64
ffn_size: 1024
shared_ffn_size: 1024
