# The Python models have 32000 tokens: add model.vocab_size=32000.
defaults: [llama2_13b, _self_]
vocab_size: 32016
rope_theta: 1000000
context_length: 16384
