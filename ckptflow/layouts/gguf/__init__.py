"""GGUF in floats or Q8_0, as llama.cpp loads it."""

import dataclasses
import re
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError, is_retryable, join_first_few
from ckptflow.blocks.attention import Attention
from ckptflow.blocks.experts import Experts
from ckptflow.blocks.mlp import GatedMlp
from ckptflow.containers import WEIGHT_SUFFIXES, gguf
from ckptflow.families import Decoder
from ckptflow.layouts.base import OUTPUT, Items, Layout, Package, ParsedFiles, main_dtype, one_file
from ckptflow.layouts.checkpoint import Description, Options, Replica, RotaryOrder
from ckptflow.layouts.gguf import metadata, model_keys, pooling, tokenizer
from ckptflow.layouts.measuring import measure
from ckptflow.model.config import get_typed
from ckptflow.model.rule import Rule, Table, as_rules, with_biases, with_prefix
from ckptflow.model.settings import Settings
from ckptflow.storage import Place
from ckptflow.tensors.operations import cast, select, stack
from ckptflow.tensors.recipes import Computed, Decoded, Tensor

FILE = "model.gguf"
_MATRICES = ("gate", "up", "down")
_LINEAR = {f"attn_{n}.weight": n for n in "qkv"} | {"attn_output.weight": "o"}
_LINEAR |= {f"ffn_{n}.weight": n for n in _MATRICES}
_OTHERS: dict[str, Rule | str] = {
    "attn_norm.weight": "attention_norm",
    "attn_q_norm.weight": "q_norm",
    "attn_k_norm.weight": "k_norm",
    "ffn_norm.weight": "mlp_norm",
    "ffn_gate_inp.weight": "router",
    **{f"ffn_{n}_exps.weight": Rule("experts.{expert}." + n, stacked=True) for n in _MATRICES},
}
_RULES = {
    **as_rules({"token_embd.weight": "embed", "output_norm.weight": "final_norm"}),
    **as_rules({metadata.HEAD: "head"}),
    **with_biases(with_prefix("blk.{layer}.", _LINEAR)),
    **with_prefix("blk.{layer}.", _OTHERS),
}
# In 16 bits, llama.cpp aborts on a norm or a bias, and a router chooses other experts.
TABLE = {
    key: dataclasses.replace(rule, widened=rule.names[0].endswith(("norm", "bias", "router")))
    for key, rule in _RULES.items()
}
_WIDENED = "ckptflow.widened_from."
_FILE_TYPES = {"float32": 0, "float16": 1, "bfloat16": 32, gguf.Q8_0: 7}
_QUANTISE = f"llama-quantize {OUTPUT}/{FILE} model-Q4_K_M.gguf Q4_K_M"


class Gguf(Layout):
    name = group = "gguf"
    architectures = (Decoder,)
    layer_blocks = (Attention, GatedMlp, Experts)
    option_names = ("tokenizer_pre",)
    supported_settings = metadata.SUPPORTED_SETTINGS
    quantize_choices = ("q8_0",)
    launch_label = "Quantise with"

    def table(self, arch: Decoder, options: Options) -> Table:
        return TABLE

    def rotary_order(self, arch: Decoder) -> RotaryOrder:
        is_llama = metadata.ARCHITECTURES.get(arch.settings.get("model_type", "")) == "llama"
        return "pairs" if is_llama else "halves"

    def stores_ties(self, options: Options) -> bool:
        return False

    def find(self, folder: Place) -> list[Place]:
        files = folder.glob(f"*{gguf.SUFFIX}")
        if not files:
            return []
        # Other weights in the folder are probably what the GGUF was made from, so prefer them.
        # If they are much smaller, they are only a head or a projector.
        others = [path for path in folder.iterdir() if path.suffix in WEIGHT_SUFFIXES]
        if others and _total_size(others) * 8 >= _total_size(files):
            return []
        if len(files) > 1:
            names = join_first_few(file.name for file in files)
            raise CkptflowError(f"{folder} holds {names}. Set source.path to one of them.")
        return files

    def owns(self, file: Place) -> bool:
        return file.suffix == gguf.SUFFIX

    def saved_tensors(self, files: list[Place], root: Place, notes: list[str]) -> dict[str, Tensor]:
        return dict(gguf.read(files[0]).tensors)

    def read(self, files: list[Place], root: Place, known: Settings) -> ParsedFiles:
        path = files[0]
        keys, stored = gguf.read(path)
        decoded = {
            key: _decode(key, each) for key, each in stored.items() if each.dtype == gguf.Q8_0
        }
        tensors = stored | decoded
        architecture = metadata.read_architecture(keys, path)
        architecture_keys, unknown = model_keys.select_keys(keys, architecture, path)
        unknown += pooling.check_stored_pooling(
            architecture_keys.get(model_keys.POOLING), path, root
        )
        metadata.require_loadable(architecture, tensors, path)
        metadata.require_recorded_tensors(keys, tensors, path)
        _require_whole_first_layer(tensors, path)
        rope_freqs = tensors.pop(metadata.DIVISORS, None)  # it encodes settings, and is no weight
        settings = metadata.read(keys, architecture_keys, rope_freqs, known, path)
        settings["tied_embeddings"] = metadata.HEAD not in tensors
        off_unless_measured = dict.fromkeys(("qkv_bias", "qk_norm", "out_bias", "mlp_bias"), False)
        return ParsedFiles(
            architecture_class=Decoder,
            replicas=_restore_dtypes(tensors, keys, path),
            stored={"": tensors},
            decoded_keys=list(decoded),
            measured=off_unless_measured | measure(TABLE, Decoder, tensors),
            settings=settings,
            config=path.name,
            unknown_settings=unknown,
            hf_config=tokenizer.token_ids(keys),
        )

    def unsupported_values(self, arch: Decoder) -> Iterator[str]:
        return metadata.unsupported_values(arch)

    def package(self, description: Description, options: Options, items: Items) -> Package:
        arch = description.arch
        assert isinstance(arch, Decoder)
        if unsupported := {item.dtype for _, item in items} - {*gguf.DTYPE_CODES, gguf.Q8_0}:
            raise CkptflowError(
                f"target=gguf does not support {unsupported.pop()}. Set target.dtype."
            )
        keys = metadata.build_keys(arch) | {"general.file_type": _FILE_TYPES[main_dtype(items)]}
        if options.quantize:
            keys |= {"general.file_type": _FILE_TYPES[gguf.Q8_0], "general.quantization_version": 2}
        # Norms, biases and routers are stored as float32. Record their dtypes, to cast them back.
        for dtype in ("float16", "bfloat16"):
            names = [
                entry.key for entry, item in items if entry.rule.widened and item.dtype == dtype
            ]
            if names:
                keys[_WIDENED + dtype] = names
        tokenizer_keys, warnings = _describe_attachments(description, options)
        stored = [
            (entry, replace(item, dtype="float32") if entry.rule.widened else item)
            for entry, item in items
        ]
        extras, vectors = gguf.encoded(keys | tokenizer_keys), metadata.build_rope_freqs(arch)
        weights = one_file(FILE, "gguf", stored, extras=extras, vectors=vectors)
        next_step = [] if options.quantize else [_QUANTISE]
        return Package([weights], warnings=warnings, launch_flags=next_step)


def _decode(key: str, stored: Tensor) -> Tensor:
    """Return the float32 values of a Q8_0 matrix, or of a stack of experts."""
    if len(stored.shape) == 3:
        limits.enforce(f"The number of experts in {key:.80}", stored.shape[0], limits.REPEATS)
        return stack([_decode(key, select(stored, expert)) for expert in range(stored.shape[0])])
    shape = gguf.shape_in_values(stored.dtype, stored.shape)
    return Computed("float32", shape, Decoded("q8_0", stored, None, (1, 32)))


def _require_whole_first_layer(tensors: Collection[str], path: Place) -> None:
    """Refuse a file in which a later layer has a tensor that layer 0 lacks.

    Optional biases and norms are detected from layer 0 alone.
    """
    for name in tensors:
        template = re.sub(r"^blk\.\d+\.", "blk.{layer}.", name)
        if template not in TABLE:
            continue
        in_first_layer = template.format(layer=0)
        if in_first_layer not in tensors:
            raise CkptflowError(f"{path} has {name:.80} but lacks {in_first_layer}.")


def _describe_attachments(description: Description, options: Options) -> tokenizer.Described:
    """Return the keys and warnings that come from the tokenizer and config files."""
    arch, attachments = description.arch, description.attachments
    assert isinstance(arch, Decoder)
    keys, warnings = tokenizer.describe(attachments, arch.vocab_size, options)
    pooling_type, more_warnings = pooling.describe_pooling(attachments.extra_files)
    if pooling_type:
        keys[f"{metadata.ARCHITECTURES[arch.model_type]}.{model_keys.POOLING}"] = pooling_type
    return tokenizer.Described(keys, warnings + more_warnings)


def list_outdated_keys(folder: Place, output: Description) -> list[str]:
    """Return ``key=value`` for each tokenizer or pooling key that a published file lacks.

    ``output`` describes the conversion as it would be done today.
    """
    try:
        stored = gguf.read(folder / FILE).keys
    except (CkptflowError, FileNotFoundError) as error:
        if is_retryable(error):
            raise
        return []  # the checksums report a missing or damaged file, and it must stay replaceable
    wanted = _describe_attachments(output, output.options).keys
    return [
        f"{key}={str(value).lower()}"
        for key, value in wanted.items()
        if isinstance(value, int) and stored.get(key) != value
    ]


def _restore_dtypes(
    tensors: dict[str, Tensor], keys: dict[str, object], path: Place
) -> list[Replica]:
    """Cast, in place, each tensor that ckptflow stored as float32 back to its original dtype.

    Return pairs of each stored tensor and its round trip, which are compared later to check that
    the cast loses no bit.
    """
    replicas = []
    for dtype in ("float16", "bfloat16"):
        for key in get_typed(keys, _WIDENED + dtype, list, path):
            stored = tensors.get(key)
            if stored is None or stored.dtype != "float32":
                continue
            tensors[key] = cast(stored, dtype, key)
            message_if_lossy = f"{path} says that {key} was {dtype}, but it holds other values."
            replicas.append(
                Replica(key, "", key, stored, cast(tensors[key], "float32", key), message_if_lossy)
            )
    return replicas


def _total_size(paths: list[Place]) -> int:
    return sum(path.size() for path in paths if path.is_file())
