defaults: [qwen3_5_122b_a10b, _self_]
hidden_size: 4096
num_layers: 60
num_experts: 512
experts_per_token: 10
