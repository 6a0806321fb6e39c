defaults: [qwen3_5_35b_a3b, _self_]
model_type: qwen3_next
num_layers: 48
num_experts: 512
experts_per_token: 10
normalize_router: true
vocab_size: 151936
