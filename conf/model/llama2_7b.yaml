defaults: [llama7b, _self_]
dtype: bfloat16
norm_eps: 1.0e-5
context_length: 4096
