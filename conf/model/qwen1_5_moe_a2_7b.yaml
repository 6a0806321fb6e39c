# The chat model. For the base one, add model.context_length=8192.
model_type: qwen2_moe
hidden_size: 2048
num_layers: 24
num_heads: 16
num_kv_heads: 16
qkv_bias: true
sliding_window: 0
ffn_size: 1408
shared_ffn_size: 5632
num_experts: 60
experts_per_token: 4
normalize_router: false
vocab_size: 151936
norm_eps: 1.0e-6
rope_theta: 1000000
rope_type: default
context_length: 32768
