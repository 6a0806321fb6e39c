layout: megatron_dist
