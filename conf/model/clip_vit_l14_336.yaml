defaults: [clip_vit_l14, _self_]
image_size: 336
