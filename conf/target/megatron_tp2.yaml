layout: megatron
tp: 2
