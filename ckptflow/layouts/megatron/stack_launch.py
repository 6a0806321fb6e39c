"""How to start each training stack on an output, and the config.json that it builds from."""

import copy
import json
import shlex
from typing import Any

from ckptflow.families import Decoder
from ckptflow.families.stack_support import Fields
from ckptflow.layouts import hf
from ckptflow.layouts.base import OUTPUT, Package
from ckptflow.layouts.checkpoint import Description, Options
from ckptflow.layouts.megatron import folders, hybrid, launch, model_args, stacks
from ckptflow.model.mappings import BRIDGE, SLIME, SWIFT, VERL
from ckptflow.storage.files import json_bytes

_NO_HF_WEIGHTS = "The output has no Hugging Face weights"
_NOTES = {
    BRIDGE: "Add the printed overrides to a recipe that builds its model from the output's "
    f"config.json. {_NO_HF_WEIGHTS}.",
    VERL: f"{_NO_HF_WEIGHTS}. If verl is to read those or to save in their format, set model.path "
    "to the Hugging Face model.",
    SWIFT: f"Add your --template to the printed flags. {_NO_HF_WEIGHTS}. If ms-swift must read "
    "those, set --model to the Hugging Face model.",
    SLIME: "Put the printed flags after the MODEL_ARGS of slime's script for this model, and add "
    "--hf-checkpoint with the Hugging Face model, which SGLang starts from.",
}
# Megatron-LM's and ms-swift's arguments for these fields.
_ARGUMENT_NAMES = {
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
}


def complete_package(
    package: Package, description: Description, dtype: str, is_torch_dist: bool
) -> None:
    """Add config.json, the launch flags, and the warnings and notes of ``target.stack``."""
    arch, options = description.arch, description.options
    assert isinstance(arch, Decoder)
    assert options.stack
    stack, support = stacks.STACKS[options.stack], stacks.get_support(arch, options.stack)
    extra_config = support.extra_config(arch.settings) if support.extra_config else {}
    package.small_files[hf.CONFIG] = json_bytes(_build_config(description, dtype) | extra_config)
    overrides: Fields = {}
    for ignored in support.list_ignored(arch.settings):
        overrides |= (fields := ignored.overrides(arch.settings))
        package.warnings.append(
            f"{stack.title} ignores the config's {ignored.name}={arch.settings[ignored.name]}, and "
            f"takes {ignored.value_in_stack(arch.settings)!r}. Start it with the printed "
            f"{' and '.join(fields)}, or its outputs change."
        )
    if support.needed_file and support.needed_file not in description.attachments.extra_files:
        package.warnings.append(
            f"{stack.title} builds the vision encoder from the publisher's {support.needed_file}, "
            "which the source lacks. Copy its Python files and config.json to the output."
        )
    package.launch_flags = _FLAGS[options.stack](arch, options, overrides)
    package.notes.append(_NOTES[options.stack])
    if not is_torch_dist and not stack.is_megatron_lm:
        package.warnings.append(
            f"{stack.title} itself loads only torch_dist, which target={options.stack} writes. "
            "Load each of these files with its model's load_state_dict."
        )


def _build_config(description: Description, dtype: str) -> dict[str, Any]:
    """Return the config.json of a Hugging Face output, with the keys that only the stacks read."""
    config, settings = copy.deepcopy(hf.output_config(description)), description.arch.settings
    hf.set_dtype(config, dtype)
    text = config.get("text_config", config)
    if "first_k_dense_replace" in text:  # the stacks follow it where transformers does not
        text["first_k_dense_replace"] = settings["dense_layers"]
    if settings["rope_type"] == "yarn" and settings["kv_rank"]:  # ms-swift has no default for these
        for rope in filter(None, (text.get("rope_scaling"), text.get("rope_parameters"))):
            rope.setdefault("mscale", settings["yarn_mscale"])
            rope.setdefault("mscale_all_dim", settings["yarn_mscale_all_dim"])
    return config


def _split_fields(arch: Decoder, options: Options) -> Fields:
    """Return the fields that say how the model is split, where they are not at their default."""
    sizes = {"tensor": options.tp, "pipeline": options.pp, "expert": options.ep}
    fields: Fields = {f"{name}_model_parallel_size": n for name, n in sizes.items() if n > 1}
    if options.vpp > 1:
        fields["virtual_pipeline_model_parallel_size"] = options.vpp
    if arch.num_experts and options.tp > 1:  # the stacks' defaults differ
        fields |= {"expert_tensor_parallel_size": options.expert_tp, "sequence_parallel": True}
    uneven = {
        "num_layers_in_first_pipeline_stage": options.first_stage_layers,
        "num_layers_in_last_pipeline_stage": options.last_stage_layers,
        "pipeline_model_parallel_layout": options.pipeline,
    }
    uneven = {name: value for name, value in uneven.items() if value}
    if uneven and stacks.builds_hybrid_model(arch, options.stack):
        return fields | {"hybrid_layer_pattern": hybrid.write_pattern(arch, options.stage_layers)}
    return fields | uneven


def _as_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _hydra_override(key: str, value: Any) -> str:
    return shlex.quote(f"{key}={_as_json(value)}")


def _bridge_flags(arch: Decoder, options: Options, overrides: Fields) -> list[str]:
    fields = _split_fields(arch, options) | overrides
    return [
        f"checkpoint.pretrained_checkpoint={OUTPUT}",
        *(_hydra_override(f"model.{name}", value) for name, value in fields.items()),
    ]


def _verl_flags(arch: Decoder, options: Options, overrides: Fields) -> list[str]:
    flags = [f"actor_rollout_ref.model.path={OUTPUT}"]
    if arch.mtp_layers:
        flags.append("actor_rollout_ref.model.mtp.enable=true")
    weights = f"{OUTPUT}/{folders.iteration_name(options.iteration)}"
    split = _split_fields(arch, options)
    own_keys = {name: split.pop(name) for name in list(split) if "parallel_size" in name}
    for role in ("actor", "ref"):
        prefix = f"actor_rollout_ref.{role}.megatron."
        flags += [
            f"{prefix}use_dist_checkpointing=true",
            f"{prefix}dist_checkpointing_path={weights}",
        ]
        flags += (_hydra_override(prefix + name, value) for name, value in own_keys.items())
    # The reference model takes the actor's.
    prefix = "++actor_rollout_ref.actor.megatron.override_transformer_config."
    return flags + [
        _hydra_override(prefix + name, each) for name, each in (split | overrides).items()
    ]


def _swift_flags(arch: Decoder, options: Options, overrides: Fields) -> list[str]:
    fields = _split_fields(arch, options)
    if arch.mtp_layers:
        fields["mtp_num_layers"] = arch.mtp_layers
    if overrides:
        fields["megatron_extra_kwargs"] = overrides
    flags = [f"--model {OUTPUT}", f"--mcore_model {OUTPUT}", *stacks.get_support(arch, SWIFT).flags]
    for name, value in fields.items():
        text = value if isinstance(value, str) else _as_json(value)
        flags.append(f"--{_ARGUMENT_NAMES.get(name, name)} {shlex.quote(text)}")
    return flags


def _slime_flags(arch: Decoder, options: Options, overrides: Fields) -> list[str]:
    fields = _split_fields(arch, options) | overrides
    if fields.pop("virtual_pipeline_model_parallel_size", None) and not options.pipeline:
        fields["num_virtual_stages_per_pipeline_rank"] = options.vpp
    if arch.num_experts:  # as a list, which decides the keys of torch_dist
        every_layer = [1] * arch.num_layers
        fields["moe_layer_freq"] = model_args.write_args(arch).get("moe_layer_freq", every_layer)
        fields["moe_grouped_gemm"] = True
    if arch.mtp_layers:
        fields["mtp_num_layers"] = arch.mtp_layers
    flags = [f"--ref-load {OUTPUT}", *stacks.get_support(arch, SLIME).flags]
    for name, value in fields.items():
        flag = "--" + _ARGUMENT_NAMES.get(name, name).replace("_", "-")
        flags.append(launch.format_flag(flag, value))
    return flags


_FLAGS = {BRIDGE: _bridge_flags, VERL: _verl_flags, SWIFT: _swift_flags, SLIME: _slime_flags}
