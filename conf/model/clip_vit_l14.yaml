defaults: [clip_vit_b32, _self_]
hidden_size: 1024
num_layers: 24
num_heads: 16
ffn_size: 4096
patch_size: 14
embed_size: 768
text_hidden_size: 768
text_num_heads: 12
text_ffn_size: 3072
