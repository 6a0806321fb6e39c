layout: codegeex
dtype: float16
hidden_size: 5120
num_layers: 39
num_heads: 40
ffn_size: 20480
vocab_size: 52224
context_length: 2048
