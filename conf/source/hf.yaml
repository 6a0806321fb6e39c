layout: hf
