defaults: [qwen3_8b, _self_]
hidden_size: 2560
ffn_size: 9728
tied_embeddings: true
