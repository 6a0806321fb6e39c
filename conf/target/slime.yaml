layout: megatron_dist
stack: slime
