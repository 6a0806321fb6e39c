"""Runs checkpoints in Meta's own model code: ``meta_judge.py WORK RANK RANKS``, once per rank.

WORK/jobs.pt holds the tokens and the folders. Rank 0 writes their logits to WORK/logits.pt.
"""

import json
import sys
from pathlib import Path

import torch
from fairscale.nn.model_parallel import initialize, layers
from llama_models.llama3 import model as llama
from llama_models.llama3.args import ModelArgs
from safetensors.torch import load_file

EMBEDDINGS = {"vocab": layers.VocabParallelEmbedding, "width": layers.ParallelEmbedding}


def run(folder, embedding, tokens):
    files = sorted([*folder.glob("*.pth"), *folder.glob("consolidated.safetensors")])
    initialize.initialize_model_parallel(len(files))
    params = json.loads((folder / "params.json").read_text())
    if "hidden_dim" in params:  # Mistral states the width that Meta derives
        params |= {"multiple_of": params["hidden_dim"], "ffn_dim_multiplier": 0.1}
    llama.VocabParallelEmbedding = EMBEDDINGS[embedding]  # LLaMA 1 and 2 differ only in this
    model = llama.Transformer(ModelArgs(max_batch_size=2, max_seq_len=64, **params))
    file = files[initialize.get_model_parallel_rank()]
    weights = torch.load(file, weights_only=True) if file.suffix == ".pth" else load_file(file)
    model.load_state_dict(weights, strict=True)
    logits = model(tokens, 0)
    initialize.destroy_model_parallel()
    return logits


if __name__ == "__main__":
    work, rank, ranks = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    torch.set_num_threads(1)
    torch.distributed.init_process_group(
        "gloo", init_method=f"file://{work}/rendezvous", rank=rank, world_size=ranks
    )
    tokens, jobs = torch.load(work / "jobs.pt")
    results = {name: run(work / name, embedding, tokens) for name, embedding in jobs.items()}
    if rank == 0:
        torch.save(results, work / "logits.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
