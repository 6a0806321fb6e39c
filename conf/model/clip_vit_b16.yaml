defaults: [clip_vit_b32, _self_]
patch_size: 16
