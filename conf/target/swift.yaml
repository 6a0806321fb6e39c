layout: megatron_dist
stack: swift
