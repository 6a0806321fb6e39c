defaults: [qwen3_5_9b, _self_]
model_type: qwen3_5_moe_text
hidden_size: 2048
num_layers: 40
num_kv_heads: 2
ffn_size: 512
shared_ffn_size: 512
num_experts: 256
experts_per_token: 8
