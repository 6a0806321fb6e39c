layout: hf_bin
