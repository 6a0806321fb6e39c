"""How an adapter of fused experts orders the columns of lora_B: as peft does, or as Unsloth did.

With E experts of rank r, peft gives expert e the columns e, e + E, e + 2E and so on. Until
September 2026 Unsloth gave it the columns e r to (e + 1) r. The shapes are the same.
"""

from ckptflow.adapters.settings import AdapterSettings, ExpertPacking
from ckptflow.base.errors import CkptflowError
from ckptflow.layouts.hf.adapter import ADAPTER_CONFIG
from ckptflow.model.config import format_setting

_BY_EXPERT, _AS_PEFT, _MIXED = "grouped_by_expert", "rank_major", "mixed"


def is_packed_by_expert(settings: AdapterSettings, parameter: str, experts: int, rank: int) -> bool:
    """Return whether each expert has adjacent columns of lora_B, and not peft's interleaved ones.

    ``parameter`` names a weight of fused experts, ``experts`` is their number, and ``rank`` is the
    LoRA rank of each. Raise an error if the config leaves the order in doubt.
    """
    record = settings.unsloth_fused_expert_lora or ExpertPacking()
    parameter_records = [
        entry for name, entry in record.parameters.items() if f".{parameter}".endswith(f".{name}")
    ]
    for entry in (record, *parameter_records):
        if entry.lora_A_layout != _BY_EXPERT:
            raise CkptflowError(
                f"{ADAPTER_CONFIG} has {format_setting('lora_A_layout', entry.lora_A_layout)}; "
                f"expected {_BY_EXPERT}. Merge it with Unsloth."
            )
        if entry.num_experts not in (None, experts):
            raise CkptflowError(
                f"{ADAPTER_CONFIG} has num_experts={entry.num_experts} for {parameter}, and the "
                f"base has {experts}. Check source.base."
            )
    layouts = {entry.lora_B_layout for entry in parameter_records} - {""}
    if not layouts:  # the parameter has no record of its own, so use the whole adapter's
        layouts = {record.lora_B_layout, settings.lora_B_layout} - {""}
    if layouts in ({_BY_EXPERT}, {_AS_PEFT}):
        return layouts == {_BY_EXPERT}
    from_unsloth = settings.unsloth_fused_expert_lora or settings.auto_mapping.get("unsloth_fixed")
    # A "mixed" layout is harmless only at rank 1, where the two orders are the same.
    if layouts - {_MIXED} or (layouts and rank > 1):
        setting = format_setting("lora_B_layout", " and ".join(sorted(layouts)))
        raise CkptflowError(
            f"{ADAPTER_CONFIG} has {setting} for {parameter}; expected either {_BY_EXPERT} or "
            f"{_AS_PEFT}."
        )
    if from_unsloth and rank > 1 and experts > 1:  # otherwise the two orders are the same
        raise CkptflowError(
            f"Unsloth saved the adapter of {parameter}, and nothing records how its lora_B is "
            f'packed. Add "lora_B_layout": "{_BY_EXPERT}" to {ADAPTER_CONFIG} if it was trained '
            f'with an Unsloth from before September 2026, and "lora_B_layout": "{_AS_PEFT}" if '
            "with a later one, or with peft's own forward pass."
        )
    return False
