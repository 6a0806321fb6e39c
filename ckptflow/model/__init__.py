"""What a model is made of: components, layers, blocks and their settings. It names no block."""
