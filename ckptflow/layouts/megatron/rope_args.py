"""Positions among Megatron's arguments, in both directions."""

from ckptflow.base.errors import CkptflowError, UnsupportedError
from ckptflow.families import Decoder
from ckptflow.families.base import Facts
from ckptflow.layouts.configs import as_config, stated, typed
from ckptflow.layouts.hf.rope import rope_facts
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
_PREFIXED = {fact: f"yarn_{key}" for fact, key in _YARN.items()}
_PREFIXED["yarn_truncate"] = "yarn_correction_range_round_to_int"
# Megatron-LM's parser has one flag for both.
_SHARED = {fact: _YARN[fact] for fact in ("rope_factor", "yarn_mscale", "yarn_mscale_all_dim")}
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


def read(args: Args, where: str) -> Facts:
    kind = "rope" if args.get("use_rotary_position_embeddings") else args.get(_KIND)
    latent = args.get("multi_latent_attention")
    if kind == "learned_absolute" and args.get("add_position_embedding", True):
        return {"learned_positions": True}
    if kind not in (None, "rope", "none" if latent else "yarn"):
        refuse(args, _KIND)
    facts = stated(args, {"rotary_fraction": "rotary_percent"})
    if args.get("partial_rotary_factor") not in (None, 1):  # ms-swift
        facts["rotary_fraction"] = args["partial_rotary_factor"]
    scalings = _scalings(args, where)
    if latent and not args.get("rope_scaling"):
        scalings = [_latent_scaling(args)]
    elif kind == "yarn":
        scalings.append(_yarn(args, _SHARED, _PREFIXED))
    real = [s for s in scalings if s["rope_type"] != "default" and s.get("rope_factor") != 1]
    if len(real) > 1:
        raise CkptflowError(f"{where} scales RoPE in two ways at once, which is not supported.")
    facts |= real[0] if real else {}
    if facts.get("rotary_fraction", 1) != 1 and (latent or kind == "yarn"):
        refuse(args, _KIND, "multi_latent_attention", "rotary_percent")
    return ({"rope_type": "default"} if scalings or "use_rope_scaling" in args else {}) | facts


def implied(args: Args, facts: Facts) -> Facts:
    """Before it had a flag, latent attention's original context was its config's default."""
    has_default = facts.get("rope_type") == "yarn" and args.get("multi_latent_attention")
    return {"rope_original_context": _UNLESS_GIVEN["rope_original_context"]} if has_default else {}


def _yarn(args: Args, *spellings: dict[str, str]) -> Facts:
    """None is a flag left at its default. An absent key says nothing: a script may have set it."""
    recorded = {fact for keys in spellings for fact, key in keys.items() if key in args}
    facts: Facts = {fact: value for fact, value in _UNLESS_GIVEN.items() if fact in recorded}
    for keys in spellings:
        facts |= stated(args, keys)
    return facts | {"rope_type": "yarn"}


def _latent_scaling(args: Args) -> Facts:
    if args.get("rope_type") in (None, "yarn"):
        return _yarn(args, _YARN)
    # Even without YaRN, these two scale the attention.
    rescaled = args.get("rotary_scaling_factor") not in (None, 1) and args.get("mscale_all_dim")
    if args["rope_type"] != "rope" or rescaled:
        refuse(args, "rope_type", "rotary_scaling_factor", "mscale_all_dim")
    return {"rope_type": "default"}


def _scalings(args: Args, where: str) -> list[Facts]:
    scalings: list[Facts] = []
    if args.get("use_rope_scaling"):
        factor = args.get("rope_scaling_factor", 8.0)
        scalings.append({"rope_type": "llama3", "rope_factor": factor})
    if linear := args.get("rotary_seq_len_interpolation_factor"):
        scalings.append({"rope_type": "linear", "rope_factor": linear})
    if as_in_hf := typed(args, "rope_scaling", dict, where):  # ms-swift
        try:
            scalings.append(rope_facts(as_in_hf, where)[0])
        except UnsupportedError as reason:
            raise CkptflowError(f"{where} was trained with rope_scaling: {reason}.") from None
    return scalings
