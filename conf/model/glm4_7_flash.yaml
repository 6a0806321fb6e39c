defaults: [moonlight_16b_a3b, _self_]
model_type: glm4_moe_lite
num_layers: 47
mtp_layers: 1
num_heads: 20
head_dim: 192
value_head_dim: 256
q_rank: 768
dense_ffn_size: 10240
ffn_size: 1536
shared_ffn_size: 1536
experts_per_token: 4
router_scale: 1.8
vocab_size: 154880
rope_theta: 1000000
context_length: 202752
