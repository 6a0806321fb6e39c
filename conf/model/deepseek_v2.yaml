defaults: [deepseek_v3, _self_]
model_type: deepseek_v2
hidden_size: 5120
num_layers: 60
mtp_layers: 0
dense_layers: 1
dense_ffn_size: 12288
ffn_size: 1536
shared_ffn_size: 3072
num_experts: 160
experts_per_token: 6
chosen_groups: 3
normalize_router: false
router_scale: 16
vocab_size: 102400
yarn_mscale: 0.707
yarn_mscale_all_dim: 0.707
