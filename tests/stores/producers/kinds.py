"""Each kind of checkpoint: the module and function that make it, and their arguments."""

from typing import NamedTuple


class Kind(NamedTuple):
    module: str
    function: str
    arguments: dict


def kind(maker, **arguments):
    return Kind(*maker.split("."), arguments)


def lora(family=None, added_tokens=0, **settings):
    return kind("lora.adapter", family=family, added_tokens=added_tokens, settings=settings)


def compressed(**scheme):
    return kind("quantised.compressed", scheme=scheme)


TORCH_ALONE = {
    "dcp": kind("fsdp.distributed"),
    "dcp-safetensors": kind("fsdp.safetensors"),
    # torch.save of each rank's state dict, under verl's file names.
    "ranks": kind("fsdp.rank_files", wrapper="fsdp2"),
    "ranks-fsdp1": kind("fsdp.rank_files", wrapper="fsdp1"),
    "ranks-sharded": kind("fsdp.rank_files", wrapper="fsdp1 without a mesh"),
}
SHARDS = {
    "trainer": kind("trainer.with_fsdp"),
    "titan": kind("titan.llama"),
    "titan-qwen3": kind("titan.qwen"),
    "accelerate-ranks": kind("trainer.with_fsdp", rank_files=True),
    "verl": kind("verl.actor"),
    "verl-columns": kind("verl.actor", columns=True),
    "verl-fsdp1": kind("verl.actor", wrapper="fsdp1"),
    "verl-sharded": kind("verl.actor", wrapper="fsdp1 without a mesh"),
    "zero1": kind("zero.engine", stage=1),
    "zero2": kind("zero.engine", stage=2),
    "zero3": kind("zero.engine", stage=3),
    "trainer-zero2": kind("zero.under_trainer", stage=2),
    "trainer-zero3": kind("zero.under_trainer", stage=3),
}
MEGATRON = {"fsdp-dtensor": kind("megatron_fsdp.dtensor")}
# These two have r = 4 and alpha = 12, unless the option ``lora`` says otherwise.
ADAPTERS_IN_SHARDS = {
    "trainer-lora": kind("trainer.with_fsdp", lora=True),
    "verl-lora": kind("verl.actor", lora=True),
}
ADAPTERS = {
    "lora": lora(),
    "lora-rs": lora(
        use_rslora=True, rank_pattern={"v_proj": 3}, alpha_pattern={r"layers\.1\..*_proj": 5}
    ),
    "lora-dora": lora(use_dora=True),
    "lora-bias": lora("qwen2", bias="all"),
    "lora-embedding": lora(target_modules=["embed_tokens", "lm_head", "q_proj"]),
    "lora-saved": lora(modules_to_save=["embed_tokens", "lm_head", "norm"]),
    "lora-resized": lora(added_tokens=3),
    "lora-tokens": lora(trainable_token_indices=[7, 2]),
    "lora-experts": lora(
        "qwen3_moe",
        target_modules=["q_proj"],
        target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
    ),
    "lora-gpt2": lora("gpt2", target_modules=["c_attn", "c_proj"], fan_in_fan_out=True),
}
LIVE = {"lora-live": kind("lora.live"), "lora-changes": kind("lora.changes")}
QUANTISED = {
    "fp8-block": kind("quantised.fp8_block"),
    "mxfp4": kind("quantised.mxfp4"),
    "ct-fp8": compressed(num_bits=8, type="float", strategy="channel"),
    "ct-fp8-block": compressed(
        num_bits=8, type="float", strategy="block", block_structure=[32, 32]
    ),
    "ct-int4": compressed(num_bits=4, strategy="group", group_size=32),
    "ct-int4-asymmetric": compressed(num_bits=4, strategy="group", group_size=32, symmetric=False),
}
KINDS = TORCH_ALONE | SHARDS | MEGATRON | ADAPTERS_IN_SHARDS | ADAPTERS | LIVE | QUANTISED
