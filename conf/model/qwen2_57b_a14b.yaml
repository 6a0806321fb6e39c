defaults: [qwen1_5_moe_a2_7b, _self_]
hidden_size: 3584
num_layers: 28
num_heads: 28
num_kv_heads: 4
ffn_size: 2560
shared_ffn_size: 20480
num_experts: 64
experts_per_token: 8
context_length: 131072
