defaults: [glm4_5, _self_]
context_length: 202752
