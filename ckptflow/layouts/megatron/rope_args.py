"""Positions among Megatron's arguments, in both directions."""

from ckptflow.base.errors import CkptflowError, UnsupportedError
from ckptflow.families import Decoder
from ckptflow.families.base import Settings
from ckptflow.layouts.configs import as_config, get_typed, pick_settings
from ckptflow.layouts.hf.rope import rope_settings
from ckptflow.layouts.megatron.block_args import Args, refuse

_KIND = "position_embedding_type"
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
_UNLESS_GIVEN = {
    "rope_original_context": 4096, "yarn_beta_fast": 32.0, "yarn_beta_slow": 1.0,
    "yarn_truncate": True,
}  # fmt: skip
KEYS = {
    *_YARN.values(), *_PREFIXED.values(), "rope_scaling", "rope_scaling_factor", "rope_type",
    "rotary_seq_len_interpolation_factor", "use_rope_scaling", "use_rotary_position_embeddings",
}  # fmt: skip


def written(arch: Decoder) -> Args:
    args: Args = {
        "position_embedding_type": "learned_absolute" if arch.learned_positions else "rope",
        "add_position_embedding": True,  # Megatron's default, and compared on load; RoPE ignores it
        "rotary_base": int(arch.rope_theta),
        "rotary_percent": float(arch.rotary_fraction),
        "rotary_interleaved": False,
        "use_rope_scaling": arch.rope_type == "llama3",
    }
    if arch.rope_type == "llama3":
        args["rope_scaling_factor"] = float(arch.rope_factor)
    if arch.rope_type == "linear":
        args["rotary_seq_len_interpolation_factor"] = int(arch.rope_factor)
    if arch.kv_rank and arch.rope_type == "yarn":
        args |= {"rope_type": "yarn"} | as_config(arch, _YARN)
    elif arch.kv_rank:  # its defaults are YaRN and 40
        args |= {"rope_type": "rope", "rotary_scaling_factor": 1.0}
    elif arch.rope_type == "yarn":
        args |= as_config(arch, _PREFIXED) | as_config(arch, _SHARED)
        args["position_embedding_type"] = "yarn"
    return args


def read(args: Args, where: str) -> Settings:
    kind = "rope" if args.get("use_rotary_position_embeddings") else args.get(_KIND)
    latent = args.get("multi_latent_attention")
    if kind == "learned_absolute" and args.get("add_position_embedding", True):
        return {"learned_positions": True}
    if kind not in (None, "rope", "none" if latent else "yarn"):
        refuse(args, _KIND)
    settings = pick_settings(args, {"rotary_fraction": "rotary_percent"})
    if args.get("partial_rotary_factor") not in (None, 1):  # ms-swift
        settings["rotary_fraction"] = args["partial_rotary_factor"]
    scalings = _scalings(args, where)
    if latent and not args.get("rope_scaling"):
        scalings = [_latent_scaling(args)]
    elif kind == "yarn":
        scalings.append(_yarn(args, _SHARED, _PREFIXED))
    real = [s for s in scalings if s["rope_type"] != "default" and s.get("rope_factor") != 1]
    if len(real) > 1:
        raise CkptflowError(f"{where} scales RoPE in two ways at once, which is not supported.")
    settings |= real[0] if real else {}
    if settings.get("rotary_fraction", 1) != 1 and (latent or kind == "yarn"):
        refuse(args, _KIND, "multi_latent_attention", "rotary_percent")
    return ({"rope_type": "default"} if scalings or "use_rope_scaling" in args else {}) | settings


def implied(args: Args, settings: Settings) -> Settings:
    """Before it had a flag, latent attention's original context was its config's default."""
    has_default = settings.get("rope_type") == "yarn" and args.get("multi_latent_attention")
    return {"rope_original_context": _UNLESS_GIVEN["rope_original_context"]} if has_default else {}


def _yarn(args: Args, *spellings: dict[str, str]) -> Settings:
    """None is a flag left at its default. An absent key says nothing: a script may have set it."""
    recorded = {setting for keys in spellings for setting, key in keys.items() if key in args}
    settings: Settings = {
        setting: value for setting, value in _UNLESS_GIVEN.items() if setting in recorded
    }
    for keys in spellings:
        settings |= pick_settings(args, keys)
    return settings | {"rope_type": "yarn"}


def _latent_scaling(args: Args) -> Settings:
    if args.get("rope_type") in (None, "yarn"):
        return _yarn(args, _YARN)
    # Even without YaRN, these two scale the attention.
    rescaled = args.get("rotary_scaling_factor") not in (None, 1) and args.get("mscale_all_dim")
    if args["rope_type"] != "rope" or rescaled:
        refuse(args, "rope_type", "rotary_scaling_factor", "mscale_all_dim")
    return {"rope_type": "default"}


def _scalings(args: Args, where: str) -> list[Settings]:
    scalings: list[Settings] = []
    if args.get("use_rope_scaling"):
        factor = args.get("rope_scaling_factor", 8.0)
        scalings.append({"rope_type": "llama3", "rope_factor": factor})
    if linear := args.get("rotary_seq_len_interpolation_factor"):
        scalings.append({"rope_type": "linear", "rope_factor": linear})
    if as_in_hf := get_typed(args, "rope_scaling", dict, where):  # ms-swift
        try:
            scalings.append(rope_settings(as_in_hf, where)[0])
        except UnsupportedError as reason:
            raise CkptflowError(f"{where} was trained with rope_scaling: {reason}.") from None
    return scalings
