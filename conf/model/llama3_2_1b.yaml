defaults: [llama3_1_8b, _self_]
hidden_size: 2048
num_layers: 16
num_heads: 32
num_kv_heads: 8
ffn_size: 8192
rope_factor: 32
tied_embeddings: true
