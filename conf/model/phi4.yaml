defaults: [phi3_medium_4k, _self_]
sliding_window: 0
vocab_size: 100352
rope_theta: 250000
context_length: 16384
