defaults: [qwen3_5_35b_a3b, _self_]
