defaults: [qwen3_5_27b, _self_]
