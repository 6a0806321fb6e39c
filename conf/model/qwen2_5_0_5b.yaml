defaults: [qwen2_5_3b, _self_]
hidden_size: 896
num_layers: 24
num_heads: 14
ffn_size: 4864
