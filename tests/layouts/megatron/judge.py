"""Runs checkpoints in the real megatron-core, one process for each rank.

The model is built from Hugging Face's config alone, so nothing that ckptflow wrote can steer it.
"""

import importlib
import multiprocessing
import os
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

import torch

JUDGES = Path(__file__).parents[3] / ".judges"
TOKENS = torch.randint(101, (2, 24), generator=torch.Generator().manual_seed(1))

# Ranks are forked from one process that has imported Megatron, which takes seconds.
_CONTEXT = multiprocessing.get_context("forkserver")


class Split(NamedTuple):
    tp: int = 1
    pp: int = 1
    vpp: int = 1
    ep: int = 1
    first_stage_layers: int | None = None
    last_stage_layers: int | None = None

    @property
    def world(self):
        return self.tp * self.pp * self.ep

    def __str__(self):
        given = self._asdict().items()
        return "_".join(f"{k}{v}" for k, v in given if v != self._field_defaults[k]) or "tp1"


def describe(folder):
    """Keyword arguments for megatron-core, from config.json."""
    from transformers import AutoConfig

    hf = AutoConfig.from_pretrained(folder).to_dict()
    kind, rope, heads = hf["model_type"], hf["rope_parameters"], hf["num_attention_heads"]
    config = {
        "num_layers": hf["num_hidden_layers"],
        "hidden_size": hf["hidden_size"],
        "ffn_hidden_size": hf["intermediate_size"],
        "num_attention_heads": heads,
        "num_query_groups": hf["num_key_value_heads"],
        "kv_channels": hf.get("head_dim") or hf["hidden_size"] // heads,
        "layernorm_epsilon": hf["rms_norm_eps"],
        "add_qkv_bias": kind == "qwen2",
        "qk_layernorm": kind.startswith("qwen3"),
    }
    if window := hf.get("sliding_window"):
        config["window_size"] = (window - 1, 0)
    if experts := hf.get("num_local_experts") or hf.get("num_experts"):
        config |= {
            "num_moe_experts": experts,
            "moe_ffn_hidden_size": hf.get("moe_intermediate_size", hf["intermediate_size"]),
            "moe_router_topk": hf["num_experts_per_tok"],
            "moe_router_pre_softmax": not hf.get("norm_topk_prob", True),
            "moe_router_load_balancing_type": "none",
            "moe_token_dispatcher_type": "allgather",
        }
    model = {
        "max_sequence_length": hf["max_position_embeddings"],
        "share_embeddings_and_output_weights": hf["tie_word_embeddings"],
        "rotary_base": rope["rope_theta"],
        "rope_scaling": rope["rope_type"] == "llama3",
        "rope_scaling_factor": rope.get("factor", 8.0),
        "seq_len_interpolation_factor": rope["factor"] if rope["rope_type"] == "linear" else None,
    }
    return {"config": config, "model": model, "vocab": hf["vocab_size"]}


def _rank(module, number, split, jobs, scratch):
    try:
        importlib.import_module(module).main(number, split, jobs, scratch)
    except BaseException:  # torch's CheckpointException is no Exception
        (scratch / f"{number}.error").write_text(traceback.format_exc())
        raise SystemExit(1) from None


def run(split, jobs, module="tests.layouts.megatron.rank"):
    """Run each (function of the module, arguments) on every rank. For each, what ranks returned."""
    _CONTEXT.set_forkserver_preload([module])
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        ranks = [
            _CONTEXT.Process(target=_rank, args=(module, number, split, jobs, scratch))
            for number in range(split.world)
        ]
        for process in ranks:
            process.start()
        try:
            while not any(p.exitcode for p in ranks) and (
                running := [p.sentinel for p in ranks if p.exitcode is None]
            ):
                wait(running)
        finally:
            for process in ranks:
                process.kill()
                process.join()
        if any(process.exitcode for process in ranks):
            errors = sorted(scratch.glob("*.error"), key=lambda path: path.stat().st_mtime_ns)
            raise RuntimeError(errors[0].read_text() if errors else "A rank was killed.")
        results = [torch.load(scratch / f"{number}.pt") for number in range(split.world)]
    return [[value for value in job if value is not None] for job in zip(*results, strict=True)]


@contextmanager
def with_transformer_engine(release):
    """Gives a ``run`` for te_rank.py in that megatron-core. It has a fork server of its own."""
    folders = [JUDGES / "transformer-engine"]
    if release != version("megatron-core"):
        folders.append(JUDGES / f"megatron-core-{release}")
    assert all(map(Path.is_dir, folders)), "Run `make test-te`, which installs these."
    spawning = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawning, _set_te_path, [folders]) as process:
        yield lambda split, jobs: process.submit(
            run, split, jobs, "tests.layouts.megatron.te_rank"
        ).result()


def _set_te_path(folders):
    os.environ["TE_PATH"] = os.pathsep.join(map(str, folders))


def logits_job(hf, checkpoint, norms="te"):
    arguments = {"spec": describe(hf), "root": checkpoint, "norms": norms}
    return "logits", arguments | {"tokens": TOKENS.tolist()}


def distance(outputs, expected):
    """The largest difference on any rank, relative to the largest expected value."""
    return ((torch.stack(outputs) - expected).abs().max() / expected.abs().max()).item()
