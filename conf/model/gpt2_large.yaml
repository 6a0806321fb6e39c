defaults: [gpt2, _self_]
hidden_size: 1280
num_layers: 36
num_heads: 20
ffn_size: 5120
