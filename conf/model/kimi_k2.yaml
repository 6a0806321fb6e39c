# The first Kimi-K2-Instruct.
defaults: [deepseek_v3, _self_]
model_type: kimi_k2
mtp_layers: 0
num_heads: 64
dense_layers: 1
num_experts: 384
expert_groups: 1
chosen_groups: 1
router_scale: 2.827
vocab_size: 163840
rope_theta: 50000
rope_factor: 32
yarn_beta_fast: 1
context_length: 131072
