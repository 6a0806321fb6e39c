# The first release, not 2507.
defaults: [qwen3_8b, _self_]
model_type: qwen3_moe
hidden_size: 2048
num_layers: 48
num_kv_heads: 4
ffn_size: 768
num_experts: 128
experts_per_token: 8
normalize_router: true
