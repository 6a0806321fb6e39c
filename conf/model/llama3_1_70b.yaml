defaults: [llama3_70b, _self_]
rope_type: llama3
rope_factor: 8
context_length: 131072
