defaults: [qwen3_1_7b, _self_]
hidden_size: 1024
ffn_size: 3072
