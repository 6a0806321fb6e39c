defaults: [deepseek_v3, _self_]
