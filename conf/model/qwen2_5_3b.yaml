defaults: [qwen2_5_7b, _self_]
hidden_size: 2048
num_layers: 36
num_heads: 16
num_kv_heads: 2
ffn_size: 11008
vocab_size: 151936
tied_embeddings: true
