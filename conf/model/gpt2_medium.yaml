defaults: [gpt2, _self_]
hidden_size: 1024
num_layers: 24
num_heads: 16
ffn_size: 4096
