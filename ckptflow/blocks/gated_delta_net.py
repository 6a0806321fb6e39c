"""Gated DeltaNet: linear attention with a state of fixed size, as in Qwen3-Next and Qwen3.5."""

from dataclasses import replace

from ckptflow.blocks.patterns import FULL, LINEAR, repeat_pattern
from ckptflow.model.block import NormedBlock, TensorSpec, norm_tensors
from ckptflow.model.config import pick_settings
from ckptflow.model.mappings import (
    SLIME,
    SWIFT,
    Args,
    FoundBlock,
    HfMapping,
    InputNorm,
    MegatronMapping,
    ModelView,
    read_layer_mask,
    read_sliding_window,
    refuse_args,
    write_layer_mask,
)
from ckptflow.model.rule import COLUMNS, RANKS, ROWS, Rule
from ckptflow.model.settings import CountOrZero, Settings, SizeOrZero

# transformers and Megatron have the same names for these.
_SIZE_KEYS = {
    "delta_key_heads": "linear_num_key_heads",
    "delta_value_heads": "linear_num_value_heads",
    "delta_key_dim": "linear_key_head_dim",
    "delta_value_dim": "linear_value_head_dim",
    "delta_conv_size": "linear_conv_kernel_dim",
}
_VARIANT, _LAYER_MASK = "experimental_attention_variant", "linear_attention_freq"
_PROJECTIONS = ("delta_q", "delta_k", "delta_v", "delta_z", "delta_b", "delta_a")
_FILTERS = ("conv_q", "conv_k", "conv_v")
# ms-swift fuses key head by key head, and leaves the norm as transformers has it.
_IN_SWIFT = {
    "self_attention.in_proj.weight": Rule(_PROJECTIONS, ROWS, interleave="delta_key_heads"),
    "self_attention.conv1d.weight": Rule(_FILTERS, ROWS, interleave="delta_key_heads"),
    "self_attention.out_norm.weight": Rule("delta_norm"),
}


def _attention_pattern_setting(in_layers: list[bool]) -> Settings:
    """Return the ``attention_pattern`` setting, given whether each layer has linear attention."""
    return {"attention_pattern": "".join(LINEAR if present else FULL for present in in_layers)}


class _GatedDeltaNetInMegatron(MegatronMapping["GatedDeltaNet"]):
    def write_args(self, block: "GatedDeltaNet", model: ModelView) -> Args:
        mask = write_layer_mask(model, block)
        if not any(mask):  # no layer has linear attention
            return {}
        return super().write_args(block, model) | {_LAYER_MASK: mask}

    def is_selected(self, args: Args) -> bool:
        return args.get(_VARIANT) in ("gated_delta_net", "gdn")

    def read_args(self, args: Args) -> Settings:
        if not self.is_selected(args):
            return {}
        if read_sliding_window(args) or args.get(_LAYER_MASK) is None:
            refuse_args(args, _VARIANT, "window_size", _LAYER_MASK)
        mask = read_layer_mask(args, _LAYER_MASK, odd_one_out=-1)
        return pick_settings(args, self.args) | _attention_pattern_setting(mask)

    def measure(self, found: FoundBlock, measured: Settings) -> Settings:
        return found.sizes | measured | _attention_pattern_setting(found.in_layers)


class GatedDeltaNet(NormedBlock):
    TITLE = "Gated DeltaNet"
    TENSORS = {
        **norm_tensors("attention_norm"),
        "delta_q": TensorSpec("delta_key_size", "hidden_size"),
        "delta_k": TensorSpec("delta_key_size", "hidden_size"),
        "delta_v": TensorSpec("delta_value_size", "hidden_size"),
        "delta_z": TensorSpec("delta_value_size", "hidden_size"),
        "delta_b": TensorSpec("delta_value_heads", "hidden_size", never_quantized=True),
        "delta_a": TensorSpec("delta_value_heads", "hidden_size", never_quantized=True),
        "conv_q": TensorSpec("delta_key_size", 1, "delta_conv_size"),
        "conv_k": TensorSpec("delta_key_size", 1, "delta_conv_size"),
        "conv_v": TensorSpec("delta_value_size", 1, "delta_conv_size"),
        "delta_log_rate": TensorSpec("delta_value_heads", keeps_float32=True),
        "delta_a_bias": TensorSpec("delta_value_heads"),
        "delta_norm": TensorSpec("delta_value_dim", keeps_float32=True, never_centred=True),
        "delta_o": TensorSpec("hidden_size", "delta_value_size"),
    }
    # Each family fuses the input projections in a way of its own.
    hf = HfMapping(
        tensors={
            "input_layernorm.weight": "attention_norm",
            "linear_attn.conv1d.weight": _FILTERS,
            "linear_attn.A_log": "delta_log_rate",
            "linear_attn.dt_bias": "delta_a_bias",
            "linear_attn.norm.weight": "delta_norm",
            "linear_attn.out_proj.weight": "delta_o",
        },
        config=_SIZE_KEYS,
    )
    megatron = _GatedDeltaNetInMegatron(
        tensors={
            "self_attention.in_proj.weight": Rule(_PROJECTIONS, ROWS, interleave=RANKS),
            "self_attention.conv1d.weight": Rule(_FILTERS, ROWS, interleave=RANKS),
            "self_attention.A_log": Rule("delta_log_rate", ROWS),
            "self_attention.dt_bias": Rule("delta_a_bias", ROWS),
            # Megatron makes this norm zero-centred like all the others.
            "self_attention.out_norm.weight": Rule("delta_norm", offset=-1),
            "self_attention.out_proj.weight": Rule("delta_o", COLUMNS),
        },
        input_norm=InputNorm("attention_norm", "input_layernorm", "self_attention.in_proj"),
        marker="self_attention.A_log",
        args=_SIZE_KEYS,
        switch={_VARIANT: "gated_delta_net"},
        other_settings=("attention_pattern",),
        llama_values={_LAYER_MASK: None},
        flags=(_VARIANT, _LAYER_MASK, *_SIZE_KEYS.values()),
        layer_mask_arg=_LAYER_MASK,
        hybrid_symbol="G",
        has_own_layer_spec=True,
        te_modules=("in_proj", "out_proj", "out_norm"),
        torch_dist_suffixes={
            "self_attention.in_proj.weight": ("query", "key", "value", "z", "beta", "alpha"),
            "self_attention.conv1d.weight": ("query", "key", "value"),
        },
    )
    megatron_by_stack = {
        SWIFT: replace(megatron, tensors={**megatron.tensors, **_IN_SWIFT}, torch_dist_suffixes={}),
        SLIME: replace(
            megatron, hf_module_prefix="self_attention.", marker="self_attention.linear_attn.A_log"
        ),
    }

    delta_key_heads: CountOrZero = 0
    delta_value_heads: CountOrZero = 0
    delta_key_dim: SizeOrZero = 0
    delta_value_dim: SizeOrZero = 0
    delta_conv_size: SizeOrZero = 0

    @property
    def delta_key_size(self) -> int:
        return self.delta_key_heads * self.delta_key_dim

    @property
    def delta_value_size(self) -> int:
        return self.delta_value_heads * self.delta_value_dim

    @classmethod
    def normalize_settings(cls, settings: Settings) -> Settings:
        """Drop the sizes if no layer has linear attention."""
        pattern, layers = settings.get("attention_pattern"), settings.get("num_layers")
        if not pattern or not layers or LINEAR in repeat_pattern(pattern, layers):
            return settings
        return {name: value for name, value in settings.items() if name not in _SIZE_KEYS}

    def check(self) -> None:
        self.require(*_SIZE_KEYS)
        if self.delta_value_heads % self.delta_key_heads:
            raise ValueError("Gated DeltaNet's key heads do not divide its value heads")

    def tp_dimensions(self) -> dict[str, int]:
        return {"key heads of Gated DeltaNet": self.delta_key_heads}
