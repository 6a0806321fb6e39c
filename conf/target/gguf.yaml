layout: gguf
