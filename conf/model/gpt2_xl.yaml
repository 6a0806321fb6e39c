defaults: [gpt2, _self_]
hidden_size: 1600
num_layers: 48
num_heads: 25
ffn_size: 6400
