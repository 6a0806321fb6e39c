layout: megatron_dist
stack: verl
