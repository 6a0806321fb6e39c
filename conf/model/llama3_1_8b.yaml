defaults: [llama3_8b, _self_]
rope_type: llama3
rope_factor: 8
context_length: 131072
