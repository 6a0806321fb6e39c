# For trying things out. It splits up to eight ways.
model_type: llama
hidden_size: 192
num_layers: 4
num_heads: 24
num_kv_heads: 8
ffn_size: 544
vocab_size: 1000
norm_eps: 3.0e-5
rope_theta: 50000
context_length: 512
