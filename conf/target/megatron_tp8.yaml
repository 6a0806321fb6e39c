layout: megatron
tp: 8
