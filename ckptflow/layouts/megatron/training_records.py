"""Where the trainers built on Megatron keep a checkpoint's settings, tokenizer and base model."""

import itertools
import json
import re
from contextlib import suppress
from typing import Any

from ckptflow.base.errors import CkptflowError
from ckptflow.containers.state_dict import children
from ckptflow.layouts.base import Companions
from ckptflow.layouts.hf import multimodal_config
from ckptflow.layouts.megatron import bridge_runs
from ckptflow.layouts.megatron.trained_with import TrainingRecord
from ckptflow.model.config import get_typed, pick_settings
from ckptflow.model.mappings import Args, read_sliding_window
from ckptflow.storage import Place
from ckptflow.storage.files import optional_json, read_json, read_yaml

RUN_CONFIG = "run_config.yaml"  # Megatron-LM from 0.21, and Megatron-Bridge
NEMO_CONFIG = "context/model.yaml"
VERL_CONFIG = "transformer_config.json"
SWIFT_ARGS = "args.json"
_METADATA = "extra_checkpoint_metadata"
# Names in TransformerConfig and GPTModel, and the same among Megatron-LM's arguments.
_ARGUMENT_NAMES = {
    "gated_linear_unit": "swiglu",
    "num_moe_experts": "num_experts",
    "rope_scaling": "use_rope_scaling",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "transformer_layer_spec": "spec",
    "activation_func": "activation",
}
_NEMO_ROPE = {
    "rope_factor": "scale_factor",
    "rope_low_freq_factor": "low_freq_factor",
    "rope_high_freq_factor": "high_freq_factor",
    "rope_original_context": "old_context_len",
}
# Another class may compute what none of its settings shows. These are compared, never imported.
_PLAIN_CLASSES = re.compile(
    r"megatron\.(bridge|training)\.models\.[\w.]*\b(Bridge)?(GPT|MLA|GPTMLA|Hybrid)"
    r"Model(Builder|Config|Provider)"
    r"|megatron\.bridge\.models\.(llama|mistral|qwen)\.[\w.]*"
    r"\b(CodeLlama|Llama(2|3|31|32)?|Mistral\w*|Qwen(2|25|3|3MoE))ModelProvider\w*"
    r"|nemo\.collections\.llm\.gpt\.model\.(base|llama|mistral|mixtral|qwen2|qwen3)"
    r"\.(?!Llama4)\w+Config\w*"
)
_BARE_EXPONENT = re.compile(r"\d+(\.\d*)?[eE][-+]?\d{1,3}")  # PyYAML takes 1e-5 for text


def read_args(state: dict[Any, Any]) -> Args:
    """Return a checkpoint's pickled ``args`` as a dict. No class in it is imported."""
    args = {k: v for k, v in (children(state.get("args")) or {}).items() if isinstance(k, str)}
    if args.get("layernorm_epsilon") is None and "norm_epsilon" in args:
        args["layernorm_epsilon"] = args["norm_epsilon"]
    return args


def list_training_records(args: Args, folder: Place, root: Place) -> list[TrainingRecord]:
    """Return each record of how an iteration was trained: its args, and a trainer's config.

    ``folder`` is the iteration's folder, and ``root`` the one where the trainer keeps its settings.
    """
    records = []
    args = _with_swift_overrides(args, root)
    if args:
        records.append(TrainingRecord("args", args))
    if (path := folder / RUN_CONFIG).is_file():
        records.append(_record_from_run_config(_read_section(path, "model"), path))
    if (path := root / NEMO_CONFIG).is_file():
        records.append(_record_from_nemo(_read_section(path, "config"), path))
    if (path := root / VERL_CONFIG).is_file():
        records.append(_record_from_config(read_json(path), path))
    return records


def companions(args: Args, folder: Place, root: Place) -> Companions:
    """Return where the trainers keep a run's configs, its tokenizer and its base model."""
    settings: Args = {}
    for record in list_training_records(args, folder, root):
        settings = record.args | settings
    inside = (
        folder / "hf",
        folder / "tokenizer",
        root / "model/huggingface",
        root / "huggingface",
        root / "context/nemo_tokenizer",
        root / "context",
    )
    bases = _find_named_paths(settings, ("hf_checkpoint", "model_dir", "hf_model_id"), root)
    return Companions(
        configs=(folder / RUN_CONFIG, root / NEMO_CONFIG, root / VERL_CONFIG, root / SWIFT_ARGS),
        tokenizers=(*inside, *_find_named_paths(settings, ("tokenizer_model",), root)),
        bases=(root, *inside, *bases),
    )


def _find_named_paths(settings: Args, keys: tuple[str, ...], root: Place) -> list[Place]:
    """Return the local paths that exist among the values of these keys. A Hub name is skipped."""
    values = [settings.get(key) for key in keys]
    names = [value for value in values if isinstance(value, str) and value]
    # A checkpoint's own files must not be able to make ckptflow read a bucket.
    names = [name for name in names if Place(name).is_local]
    # A relative path is from wherever training was started, which is often above the run.
    paths = []
    for name, start in itertools.product(names, (*root.parents, Place())):
        with suppress(CkptflowError, OSError, ValueError):  # the name may be no valid path
            path = start / name
            if path.is_file() or path.is_dir():
                paths.append(path.parent.resolve() / path.name)
    return list(dict.fromkeys(paths))


def _with_swift_overrides(args: Args, root: Place) -> Args:
    """Return the args with what ms-swift keeps in args.json, and its JSON strings parsed.

    ``model_dir`` is the base model. ``rope_scaling`` and ``megatron_extra_kwargs`` override that
    model's config.
    """
    if saved := optional_json(root / SWIFT_ARGS):
        keys = ("model_dir", "rope_scaling", "megatron_extra_kwargs")
        args = args | {key: saved[key] for key in keys if saved.get(key) and not args.get(key)}
    for key in ("rope_scaling", "megatron_extra_kwargs"):
        if isinstance(args.get(key), str):
            # Invalid JSON stays text, and is refused later.
            with suppress(ValueError, RecursionError):
                args = args | {key: json.loads(args[key])}
    if isinstance(args.get("rope_scaling"), bool):  # GPTModel's flag, as some scripts record it
        args = _as_arguments({"rope_scaling": args["rope_scaling"]}) | args | {"rope_scaling": None}
    return args | _as_arguments(get_typed(args, "megatron_extra_kwargs", dict, root))


def _read_section(path: Place, key: str) -> dict[str, Any]:
    """Return one top-level mapping of a YAML file."""
    content = read_yaml(path)
    section = content.get(key) if isinstance(content, dict) else None
    if not isinstance(section, dict):
        raise CkptflowError(f"{path} has no '{key}' section, so it does not describe the model.")
    return section


def _require_plain_class(config: dict[str, Any], path: Place) -> None:
    """Refuse a config whose model class may compute something that its settings do not show."""
    for key in ("_target_", "_builder_"):
        name = get_typed(config, key, str, path)
        if name and not _PLAIN_CLASSES.fullmatch(name):
            raise _custom_class_error(name, path)


def _require_stock_layers(spec: Any, path: Place) -> None:
    """Refuse a HybridModel's layer spec if it names any class from outside megatron-core."""
    waiting, seen = [spec], set()
    while waiting:
        node = waiting.pop()
        if id(node) in seen or not isinstance(node, dict | list):
            continue
        seen.add(id(node))
        name = node.get("_target_") if isinstance(node, dict) else None
        if isinstance(name, str) and not name.startswith("megatron.core."):
            raise _custom_class_error(name, path)
        waiting += node.values() if isinstance(node, dict) else node


def _custom_class_error(name: str, path: Place) -> CkptflowError:
    return CkptflowError(
        f"{path} builds the model with {name[:200]}, which no supported family has."
    )


def _as_arguments(config: dict[Any, Any]) -> Args:
    """Rename the fields of a TransformerConfig or a model provider to Megatron-LM's arguments."""
    args: Args = {}
    for key, value in config.items():
        if isinstance(value, dict) and isinstance(value.get("_target_"), str):
            value = value["_target_"]
        if isinstance(value, str) and _BARE_EXPONENT.fullmatch(value):
            value = float(value)
        if key == "activation_func" and isinstance(value, str):
            value = value.rpartition(".")[2]
        if key == "share_embeddings_and_output_weights" and value is not None:
            args["untie_embeddings_and_output_weights"] = not value
        elif key == "rope_scaling" and isinstance(value, dict):
            args[key] = value
        elif isinstance(key, str) and key not in ("_target_", "_builder_"):
            args[_ARGUMENT_NAMES.get(key, key)] = value
    return args


def _record_from_config(config: dict[str, Any], path: Place) -> TrainingRecord:
    """Return the training record in a model config of Megatron-Bridge, NeMo or verl."""
    # NeMo, and Bridge's first providers, store Llama 3's scaling in fields of their own.
    settings = pick_settings(config, _NEMO_ROPE)
    if settings or re.search(r"\.Llama3[12](Config|ModelProvider)", str(config.get("_target_"))):
        settings["rope_type"] = "llama3"
    rest = {key: value for key, value in config.items() if key not in _NEMO_ROPE.values()}
    rest, of_gemma = bridge_runs.split_gemma_fields(rest, str(path))
    return TrainingRecord(path.name, _as_arguments(rest), settings | of_gemma, is_model_config=True)


def _record_from_run_config(config: dict[str, Any], path: Place) -> TrainingRecord:
    """Return the training record in the run_config.yaml of Megatron-LM or Megatron-Bridge."""
    # The nested config wins: with latent attention, the outer rotary_base is stale.
    flat = config | get_typed(config, "transformer", dict, path)
    flat.pop("transformer", None)
    flat.setdefault("hf_model_id", get_typed(config, _METADATA, dict, path).get("hf_model_id"))
    model = bridge_runs.find_model(config.get("_target_"), bool(flat.get("num_moe_experts")))
    if model is None:
        _require_stock_layers(flat.pop("hybrid_stack_spec", None), path)
        _require_plain_class(config, path)
        return _record_from_config(flat, path)
    builder = config.get("_builder_")
    if builder and not (model.is_built_by(builder) or _PLAIN_CLASSES.fullmatch(str(builder))):
        raise _custom_class_error(str(builder), path)
    for key in ("transformer_layer_spec", "hybrid_stack_spec"):
        if isinstance(flat.get(key), dict) and model.is_built_by(flat[key].get("_target_")):
            del flat[key]
    _require_stock_layers(flat.pop("hybrid_stack_spec", None), path)
    flat.setdefault("rope_scaling", False)  # Qwen3.5's config has no such field
    record = _record_from_config(flat, path)._replace(model_type=model.text.model_type)
    if model.vision is None:
        return record
    around_text = bridge_runs.build_multimodal_config(flat, model.vision, str(path))
    settings = multimodal_config.read_vision_settings(around_text, model.vision)
    return record._replace(settings=settings | record.settings, multimodal_config=around_text)


def _record_from_nemo(config: dict[str, Any], path: Place) -> TrainingRecord:
    _require_plain_class(config, path)
    record = _record_from_config({"rope_scaling": False} | config, path)
    if window := read_sliding_window(record.args, str(path)):
        record.settings["sliding_window"] = window - 1  # NeMo stores Hugging Face's number as it is
    return record
