"""What a test may ask of a kind."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Options:
    # The model. Three ranks cut these sizes unevenly.
    family: str | None = None  # a model_type; most kinds default to llama
    config: dict = field(default_factory=dict)  # keys of its config, which win over those below
    hidden: int = 64
    ffn: int = 88
    layers: int = 2
    heads: int = 4
    kv_heads: int = 2
    vocab: int = 131
    tied: bool = False
    moe: bool = False  # short for family="qwen3_moe"
    dtype: str | None = None  # float32 under FSDP and Trainer, else bfloat16

    # Training.
    world: int = 3
    replicas: int = 1  # HSDP: copies of the model among the processes
    tp: int = 1  # FSDP2 and Megatron-FSDP
    ep: int = 1  # Megatron-FSDP
    steps: int = 2  # for zero1 to zero3
    frozen: bool = False  # leave a matrix and a norm untrained
    buffer: bool = False  # add the buffer model.marker
    final_norm: bool = True  # False trains a model that lacks a tensor
    zero: dict = field(default_factory=dict)  # keys of zero_optimization
    deepspeed: dict = field(default_factory=dict)  # other keys of DeepSpeed's config

    # Adapters and quantisers.
    rank: int = 8
    lora: dict = field(default_factory=dict)  # fields of LoraConfig
    base: str | None = None  # for lora*: the folder of a model to adapt, in place of a random one
    start: str = "plain"  # for lora-changes: a key of lora_fields.STARTS
    block: int = 48  # for fp8-block; published models have 128
