layout: megatron_dist
stack: bridge
