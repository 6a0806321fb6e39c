defaults: [qwen3_5_2b, _self_]
hidden_size: 1024
ffn_size: 3584
