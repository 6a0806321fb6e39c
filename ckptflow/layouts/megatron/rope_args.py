"""Positions among Megatron's arguments, in both directions."""

from collections.abc import Iterator

from ckptflow.base.errors import CkptflowError, UnsupportedError
from ckptflow.families import Decoder
from ckptflow.layouts.hf.rope import read_scaling
from ckptflow.model.config import as_config, get_typed, pick_settings
from ckptflow.model.mappings import Args, refuse_args
from ckptflow.model.rope import Rope
from ckptflow.model.settings import Settings

_POSITION_TYPE = "position_embedding_type"
# Latent attention has YaRN in its config. Other attention has the same with "yarn_" before them.
_YARN = {
    "rope_factor": "rotary_scaling_factor",
    "rope_original_context": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_mscale": "mscale",
    "yarn_mscale_all_dim": "mscale_all_dim",
}
_PREFIXED = {setting: f"yarn_{key}" for setting, key in _YARN.items()}
_PREFIXED["yarn_truncate"] = "yarn_correction_range_round_to_int"
# Megatron-LM's parser has one flag for both.
_SHARED = {
    setting: _YARN[setting] for setting in ("rope_factor", "yarn_mscale", "yarn_mscale_all_dim")
}
_FLAG_DEFAULTS = {
    "rope_original_context": 4096, "yarn_beta_fast": 32.0, "yarn_beta_slow": 1.0,
    "yarn_truncate": True,
}  # fmt: skip
KEYS = {
    *_YARN.values(), *_PREFIXED.values(), "rope_scaling", "rope_scaling_factor", "rope_type",
    "rotary_seq_len_interpolation_factor", "use_rope_scaling", "use_rotary_position_embeddings",
}  # fmt: skip


def write_args(arch: Decoder, is_latent: bool) -> Args:
    """Return Megatron's position arguments. ``is_latent`` is for multi-latent attention."""
    rope = arch.rope
    args: Args = {
        _POSITION_TYPE: "learned_absolute" if arch.learned_positions else "rope",
        "add_position_embedding": True,  # Megatron's default, and compared on load; RoPE ignores it
        "rotary_base": int(rope.rope_theta),
        "rotary_percent": float(rope.rotary_fraction),
        "rotary_interleaved": False,
        "use_rope_scaling": rope.rope_type == "llama3",
    }
    if rope.rope_type == "llama3":
        args["rope_scaling_factor"] = float(rope.rope_factor)
    if rope.rope_type == "linear":
        args["rotary_seq_len_interpolation_factor"] = int(rope.rope_factor)
    if is_latent and rope.rope_type == "yarn":
        args |= {"rope_type": "yarn"} | as_config(rope.settings, _YARN)
    elif is_latent:  # latent attention would default to YaRN with a factor of 40
        args |= {"rope_type": "rope", "rotary_scaling_factor": 1.0}
    elif rope.rope_type == "yarn":
        args |= as_config(rope.settings, _PREFIXED) | as_config(rope.settings, _SHARED)
        args[_POSITION_TYPE] = "yarn"
    return args


def unsupported_values(rope: Rope) -> Iterator[str]:
    if not float(rope.rope_theta).is_integer():
        yield f"the fractional rope_theta={rope.rope_theta}"
    if rope.rope_type == "linear" and not float(rope.rope_factor).is_integer():
        yield f"the fractional RoPE factor {rope.rope_factor}"
    if rope.rope_type == "llama3" and rope.rope_original_context != 8192:
        yield f"other bands than Llama 3's (rope_original_context={rope.rope_original_context})"
    if rope.rope_type == "yarn" and rope.rotary_fraction != 1:
        yield "YaRN on a part of each head (partial_rotary_factor)"


def read_args(args: Args, where: str) -> Settings:
    """Return the position settings in a run's args. ``where`` names the checkpoint in errors."""
    position_type = (
        "rope" if args.get("use_rotary_position_embeddings") else args.get(_POSITION_TYPE)
    )
    is_latent = args.get("multi_latent_attention")
    if position_type == "learned_absolute" and args.get("add_position_embedding", True):
        return {"learned_positions": True}
    if position_type not in (None, "rope", "none" if is_latent else "yarn"):
        refuse_args(args, _POSITION_TYPE)
    settings = pick_settings(args, {"rotary_fraction": "rotary_percent"})
    if args.get("partial_rotary_factor") not in (None, 1):  # ms-swift
        settings["rotary_fraction"] = args["partial_rotary_factor"]
    scalings = _list_scalings(args, where)
    if is_latent and not args.get("rope_scaling"):
        scalings = [_read_latent_scaling(args)]
    elif position_type == "yarn":
        scalings.append(_read_yarn(args, _SHARED, _PREFIXED))
    active = [
        scaling
        for scaling in scalings
        if scaling["rope_type"] != "default" and scaling.get("rope_factor") != 1
    ]
    if len(active) > 1:
        raise CkptflowError(f"{where} scales RoPE in two ways at once, which is not supported.")
    settings |= active[0] if active else {}
    if settings.get("rotary_fraction", 1) != 1 and (is_latent or position_type == "yarn"):
        refuse_args(args, _POSITION_TYPE, "multi_latent_attention", "rotary_percent")
    if scalings or "use_rope_scaling" in args:  # otherwise the args leave the type unknown
        return {"rope_type": "default"} | settings
    return settings


def implied_settings(args: Args, settings: Settings) -> Settings:
    """Return YaRN's default original context for latent attention, or {} for other models.

    Before Megatron had a flag for it, the default of MLATransformerConfig applied.
    """
    has_default = settings.get("rope_type") == "yarn" and args.get("multi_latent_attention")
    return {"rope_original_context": _FLAG_DEFAULTS["rope_original_context"]} if has_default else {}


def _read_yarn(args: Args, *key_sets: dict[str, str]) -> Settings:
    """Return YaRN's settings. Each of ``key_sets`` maps settings to args, and the last wins.

    An arg that is None was left at its default. An absent arg gives no setting, since a script may
    have set the value.
    """
    recorded = {setting for keys in key_sets for setting, key in keys.items() if key in args}
    settings: Settings = {
        setting: value for setting, value in _FLAG_DEFAULTS.items() if setting in recorded
    }
    for keys in key_sets:
        settings |= pick_settings(args, keys)
    return settings | {"rope_type": "yarn"}


def _read_latent_scaling(args: Args) -> Settings:
    """Return the RoPE scaling of multi-latent attention, whose default is YaRN."""
    if args.get("rope_type") in (None, "yarn"):
        return _read_yarn(args, _YARN)
    # Even without YaRN, rotary_scaling_factor and mscale_all_dim together scale the attention.
    rescaled = args.get("rotary_scaling_factor") not in (None, 1) and args.get("mscale_all_dim")
    if args["rope_type"] != "rope" or rescaled:
        refuse_args(args, "rope_type", "rotary_scaling_factor", "mscale_all_dim")
    return {"rope_type": "default"}


def _list_scalings(args: Args, where: str) -> list[Settings]:
    """Return the settings of each Llama 3, linear or ms-swift RoPE scaling in the args."""
    scalings: list[Settings] = []
    if args.get("use_rope_scaling"):
        factor = args.get("rope_scaling_factor", 8.0)
        scalings.append({"rope_type": "llama3", "rope_factor": factor})
    if linear := args.get("rotary_seq_len_interpolation_factor"):
        scalings.append({"rope_type": "linear", "rope_factor": linear})
    if as_in_hf := get_typed(args, "rope_scaling", dict, where):  # ms-swift
        try:
            scaling, _unknown = read_scaling(as_in_hf, where)
            scalings.append(scaling)
        except UnsupportedError as reason:
            raise CkptflowError(f"{where} was trained with rope_scaling: {reason}.") from None
    return scalings
