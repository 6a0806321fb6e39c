defaults: [glm4_5, _self_]
hidden_size: 4096
num_layers: 46
qk_norm: false
dense_layers: 1
dense_ffn_size: 10944
ffn_size: 1408
shared_ffn_size: 1408
num_experts: 128
router_scale: 1
