"""Chooses the weights that ``target.quantize`` encodes, and describes them for config.json."""

import re
from collections.abc import Collection
from typing import Any

from ckptflow.base.errors import CkptflowError, bullets
from ckptflow.families import Decoder
from ckptflow.families.decoder import MTP
from ckptflow.families.vision_family import VISION
from ckptflow.layouts.checkpoint import BaseQuantization, Description, WeightFormat
from ckptflow.layouts.hf import decoder_names, multimodal_names
from ckptflow.layouts.table import Entry
from ckptflow.model.rule import ROW_BY_ROW, TEXT
from ckptflow.tensors.formats import fp8
from ckptflow.tensors.recipes import Encoding

WEIGHT_FORMATS = {
    "fp8": WeightFormat(
        Encoding("fp8", (128, 128), "float32"), "{key}", fp8.DTYPE, "{key}_scale_inv"
    ),
    "int4": WeightFormat(
        Encoding("int4", (1, 32), "bfloat16"), "{key}_packed", "int32", "{key}_scale", "int32"
    ),
    "mxfp4": WeightFormat(
        Encoding("mxfp4", (1, 32), "uint8", True), "{key}_blocks", "uint8", "{key}_scales"
    ),
    "q8_0": WeightFormat(Encoding("q8_0", (1, 32), ""), "{key}", "uint8"),
}
# Servers join each of these with the matrix after it, as they do q with k and v.
_FUSED_BEFORE_ANOTHER = re.compile(r"\.((q|k|gate|q_a)_proj|w1|in_proj_qkv)\.weight$")


def select_weights(output: Description, entries: list[Entry]) -> dict[str, WeightFormat]:
    """Return the format of each stored tensor that is to be quantised, by its key."""
    choice, arch = output.options.quantize, output.arch
    if choice == "base":
        assert output.base_quantization
        return _select_as_in_base(output, output.base_quantization, entries)
    assert choice and isinstance(arch, Decoder)
    if choice == "q8_0":  # as llama-quantize does: every matrix but the routers
        chosen = [entry for entry in entries if not entry.rule.widened]
    else:
        chosen = _list_linear_layers(arch, entries)
        if choice == "mxfp4" or (choice == "int4" and arch.num_experts):
            chosen = [entry for entry in chosen if entry.rule.is_for_experts]
        _require_loadable(choice, chosen, output.path)
    return dict.fromkeys((entry.key for entry in chosen), WEIGHT_FORMATS[choice])


def _list_linear_layers(arch: Decoder, entries: list[Entry]) -> list[Entry]:
    """Return the text model's linear layers and experts, apart from those that stay in floats."""
    matrices = {
        name
        for component in (TEXT, MTP)
        if component in arch.components
        for placed in arch.components[component].placed_blocks()
        if placed.layer is not None
        for name, spec, shape in placed.tensors()
        if len(shape) == 2 and not (spec.never_quantized or spec.keeps_float32)
    }
    return [
        entry
        for entry in entries
        if entry.name in matrices
        # GPT-2's transposed matrices are in Conv1D modules, which no loader quantises.
        and (entry.rule.stacked or (entry.key.endswith(".weight") and not entry.rule.transposed))
    ]


def _require_loadable(choice: str, chosen: list[Entry], path: str) -> None:
    """Refuse a format that no loader has for this model's modules."""
    is_gpt_oss = any(each.rule.stacked and each.rule.interleave == ROW_BY_ROW for each in chosen)
    stacked_key = next((entry.key for entry in chosen if entry.rule.stacked), None)
    if choice == "mxfp4" and not is_gpt_oss:
        problem = "that format is for gpt-oss's experts. Use fp8 or int4"
    elif choice != "mxfp4" and is_gpt_oss:
        problem = "gpt-oss's experts are served in MXFP4. Use target.quantize=mxfp4"
    elif choice == "int4" and stacked_key:
        problem = f"that format cannot hold {stacked_key}, a stack of experts. Use fp8"
    elif not chosen:
        problem = "it has no Linear layers. Leave that key out"
    else:
        return
    raise CkptflowError(f"target.quantize={choice} does not support {path}: {problem}.")


def _select_as_in_base(
    output: Description, base: BaseQuantization, entries: list[Entry]
) -> dict[str, WeightFormat]:
    """Return the base's formats, or refuse if the output lacks a weight that the base quantises."""
    arch, keys = output.arch, {entry.key for entry in entries}
    lacking = base.formats.keys() - keys
    if isinstance(arch, Decoder) and MTP not in arch.components:
        lacking -= {key for key in lacking if _is_in_mtp(key, arch)}
    if isinstance(arch, Decoder) and VISION not in arch.components:
        lacking -= {*multimodal_names.list_vision_keys(lacking)}
    if lacking:
        raise CkptflowError(
            "target.quantize=base cannot match source.base, which quantises weights that the "
            f"output has no key for. Name a format, such as target.quantize=fp8."
            f"{bullets(sorted(lacking))}"
        )
    return {key: weight_format for key, weight_format in base.formats.items() if key in keys}


def _is_in_mtp(key: str, arch: Decoder) -> bool:
    number = re.search(r"\.layers\.(\d{1,9})\.", key)
    is_after_last_layer = bool(number and int(number[1]) >= arch.num_layers)
    return is_after_last_layer or bool(decoder_names.mtp_keys([key], None, arch.family))


def build_config_keys(
    output: Description, entries: list[Entry], quantised: Collection[str]
) -> dict[str, Any]:
    """Return the keys that tell a loader which of config.json's modules are quantised, and how."""
    choice, arch = output.options.quantize, output.arch
    if output.base_quantization:
        return output.base_quantization.config_keys
    if choice == "q8_0":
        return {}
    assert isinstance(arch, Decoder)
    # vLLM matches whole names. A tied head has no key, but is a module all the same.
    keys = [entry.key for entry in entries if entry.key not in quantised]
    modules = [key.removesuffix(".weight") for key in keys if key.endswith(".weight")]
    head = decoder_names.find_key("head", arch.family).removesuffix(".weight")
    modules = list(dict.fromkeys([*modules, head, "lm_head"]))
    # A vision encoder's modules have other names in each loader, under the same top one.
    vision_keys = multimodal_names.list_vision_keys(keys)
    encoders = dict.fromkeys(key.removeprefix("model.").partition(".")[0] for key in vision_keys)
    if choice == "fp8":
        prefixed = (prefix + name for name in encoders for prefix in ("", "model."))
        settings = _describe_fp8([*modules, *prefixed])
    elif choice == "int4":
        settings = _describe_int4([*modules, *(f"re:(model\\.)?{name}\\..*" for name in encoders)])
    else:
        in_layers = ["model.layers.*.self_attn", "model.layers.*.mlp.router"]  # as published
        outside = [name for name in modules if ".layers." not in name]
        settings = {"quant_method": "mxfp4", "modules_to_not_convert": in_layers + outside}
    return {"quantization_config": settings}


def _describe_fp8(skipped: list[str]) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(WEIGHT_FORMATS["fp8"].encoding.cell),
        "modules_to_not_convert": skipped,
    }


def _describe_int4(skipped: list[str]) -> dict[str, Any]:
    _, group_size = WEIGHT_FORMATS["int4"].encoding.cell
    weights = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group"}
    group = {"targets": ["Linear"], "weights": weights | {"group_size": group_size}}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": skipped,
    }


def warn_for_vllm(entries: list[Entry], formats: dict[str, WeightFormat]) -> list[str]:
    """Warn if an FP8 block would lie across two matrices that servers fuse."""
    for entry in entries:
        height = formats[entry.key].encoding.cell[0] if entry.key in formats else 1
        if entry.shape and entry.shape[0] % height and _FUSED_BEFORE_ANOTHER.search(entry.key):
            return [
                f"{entry.key} has {entry.shape[0]:,} rows. vLLM fuses it with its neighbour, and "
                f"loads that in block FP8 only if the rows are a multiple of {height}."
            ]
    return []


def warn_for_transformers(entries: list[Entry], formats: dict[str, WeightFormat]) -> list[str]:
    """Warn if transformers would misread an FP8 weight: it takes shape / scales as the block."""
    for entry in entries:
        if entry.key not in formats or formats[entry.key].encoding.form != "fp8":
            continue
        block = formats[entry.key].encoding.cell
        sizes = zip(entry.shape[-2:], block, strict=True)
        if any(length > side and length % side for length, side in sizes):
            return [
                f"{entry.key} is {list(entry.shape)}, so its last FP8 block is partial. When "
                "transformers 5.27 dequantises such a weight, as it does on a CPU, it fails or "
                "silently applies the wrong scales. For that, convert with source.dequantize=true."
            ]
    return []
