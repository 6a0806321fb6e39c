layout: megatron
