"""Code that has real trainers and quantisers write checkpoints, in processes of their own."""
