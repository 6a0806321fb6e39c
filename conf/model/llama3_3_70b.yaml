defaults: [llama3_1_70b, _self_]
