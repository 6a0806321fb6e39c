defaults: [deepseek_v2, _self_]
hidden_size: 2048
num_layers: 27
num_heads: 16
q_rank: 0
dense_ffn_size: 10944
ffn_size: 1408
shared_ffn_size: 2816
num_experts: 64
expert_groups: 1
chosen_groups: 1
router_scale: 1
