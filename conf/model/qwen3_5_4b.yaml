defaults: [qwen3_5_9b, _self_]
hidden_size: 2560
ffn_size: 9216
tied_embeddings: true
