"""The usual ways to convert, which hold the whole model. Each runs as a command of its own."""

import importlib
import json
import sys
from pathlib import Path
from typing import Any


def hf_to_megatron(source: Path, output: Path, tp: int) -> None:
    """Load everything, chunk, torch.save."""
    import torch
    from safetensors.torch import load_file

    config = json.loads((source / "config.json").read_text())
    weights = {k: v for path in source.glob("*.safetensors") for k, v in load_file(path).items()}
    ranks: list[dict[str, torch.Tensor]] = [{} for _ in range(tp)]

    def put(key: str, tensor: torch.Tensor, axis: int | None = None) -> None:
        parts = [tensor] * tp if axis is None else tensor.chunk(tp, axis)
        for rank, part in zip(ranks, parts, strict=True):
            rank[key] = part.clone()

    def fused(keys: list[str], groups: int) -> torch.Tensor:
        grouped = [weights[key].view(groups, -1, config["hidden_size"]) for key in keys]
        return torch.cat(grouped, 1).flatten(0, 1)

    padding = -config["vocab_size"] % (128 * tp)
    for ours, theirs in (
        ("embedding.word_embeddings", "model.embed_tokens"),
        ("output_layer", "lm_head"),
    ):
        padded = torch.nn.functional.pad(weights[f"{theirs}.weight"], (0, 0, 0, padding))
        put(f"{ours}.weight", padded, 0)
    put("decoder.final_layernorm.weight", weights["model.norm.weight"])
    for layer in range(config["num_hidden_layers"]):
        old, new = f"model.layers.{layer}.", f"decoder.layers.{layer}."
        qkv = fused(
            [f"{old}self_attn.{n}_proj.weight" for n in "qkv"], config["num_key_value_heads"]
        )
        put(new + "input_layernorm.weight", weights[old + "input_layernorm.weight"])
        put(new + "self_attention.linear_qkv.weight", qkv, 0)
        put(new + "self_attention.linear_proj.weight", weights[old + "self_attn.o_proj.weight"], 1)
        put(new + "pre_mlp_layernorm.weight", weights[old + "post_attention_layernorm.weight"])
        put(
            new + "mlp.linear_fc1.weight",
            fused([f"{old}mlp.{n}_proj.weight" for n in ("gate", "up")], tp),
            0,
        )
        put(new + "mlp.linear_fc2.weight", weights[old + "mlp.down_proj.weight"], 1)
    for number, rank in enumerate(ranks):
        folder = output / f"release/mp_rank_{number:02d}"
        folder.mkdir(parents=True)
        torch.save({"model": rank, "checkpoint_version": 3.0}, folder / "model_optim_rng.pt")


def reshard(source: Path, output: Path) -> None:
    import transformers

    loader: Any = transformers.AutoModelForCausalLM
    loader.from_pretrained(source).save_pretrained(output, max_shard_size="1GB")


def join_dcp(source: Path, output: Path) -> None:
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    output.mkdir()
    dcp_to_torch_save(source, output / "model.pt")


def merge_with_peft(adapter: Path, output: Path, base: Path) -> None:
    import transformers

    loader: Any = transformers.AutoModelForCausalLM
    peft = importlib.import_module("peft")  # which is installed apart
    model = peft.PeftModel.from_pretrained(loader.from_pretrained(base), adapter)
    model.merge_and_unload().save_pretrained(output)


if __name__ == "__main__":
    job, source, output = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    if job == "reshard":
        reshard(source, output)
    elif job == "dcp":
        join_dcp(source, output)
    elif job == "peft":
        merge_with_peft(source, output, Path(sys.argv[4]))
    else:
        hf_to_megatron(source, output, tp=4)
