# The text model, as in the larger Gemma 3 presets.
defaults: [gemma3_1b, _self_]
hidden_size: 2560
num_layers: 34
num_heads: 8
num_kv_heads: 4
sliding_window: 1024
ffn_size: 10240
vocab_size: 262208
rope_type: linear
rope_factor: 8
context_length: 131072
