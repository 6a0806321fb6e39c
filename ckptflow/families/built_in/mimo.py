"""MiMo-7B: Qwen2 with an MTP layer."""

from dataclasses import replace

from ckptflow.families.built_in import qwen
from ckptflow.families.family import MtpNames
from ckptflow.families.ignored_settings import NO_WINDOW_IN_SWIFT
from ckptflow.families.stack_support import in_swift
from ckptflow.model.mappings import SWIFT
from ckptflow.model.rule import Rule, with_prefix

_MTP_LAYER = "model.mtp_layers.0."
_MTP_TENSORS: dict[str, Rule | str] = {
    "token_layernorm.weight": "mtp_embed_norm",
    "hidden_layernorm.weight": "mtp_hidden_norm",
    "input_proj.weight": Rule("mtp_proj", halves_swapped=True),  # it takes the hidden state first
    "final_layernorm.weight": "mtp_final_norm",
}

FAMILIES = [
    replace(
        qwen.QWEN2,
        model_type="mimo",
        hf_class="MiMoForCausalLM",
        fixed_config={"attention_bias": True, "use_mrope": False},
        classifiers=(),
        has_remote_code=True,
        mtp=MtpNames(
            "num_nextn_predict_layers", _MTP_LAYER, with_prefix(_MTP_LAYER, _MTP_TENSORS), {}
        ),
        is_preferred=False,
        stacks={**qwen.QWEN2.stacks, SWIFT: in_swift("mimo").ignoring(NO_WINDOW_IN_SWIFT)},
    )
]
