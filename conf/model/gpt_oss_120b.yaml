defaults: [gpt_oss_20b, _self_]
num_layers: 36
num_experts: 128
