defaults: [llama2_7b, _self_]
num_kv_heads: 8
ffn_size: 14336
vocab_size: 128256
rope_theta: 500000
context_length: 8192
