layout: megatron
tp: 4
