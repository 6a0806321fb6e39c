layout: megatron_clip
