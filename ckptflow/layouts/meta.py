"""Meta's releases: params.json and consolidated.NN.pth, with rotary rows in adjacent pairs."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, ClassVar, Literal

from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError
from ckptflow.blocks.attention import Attention
from ckptflow.blocks.mlp import GatedMlp
from ckptflow.containers.state_dict import read_state_dict, strip_wrappers
from ckptflow.families import Decoder
from ckptflow.layouts.base import (
    Items,
    Layout,
    Package,
    ParsedFiles,
    by_file,
    existing,
    find_undivided,
    numbered,
    one_file,
    require_ranks,
)
from ckptflow.layouts.checkpoint import Description, Options, UnknownSetting
from ckptflow.layouts.configs import unknown_settings
from ckptflow.layouts.measuring import measure
from ckptflow.layouts.table import Entry, expand, place_by_tensor_rank
from ckptflow.model.config import as_config, format_setting, pick_settings
from ckptflow.model.rule import COLUMNS, ROWS, Rule, Table, with_prefix
from ckptflow.model.settings import Settings
from ckptflow.storage import Place
from ckptflow.storage.files import json_bytes, read_json
from ckptflow.tensors.recipes import Tensor

PARAMS = "params.json"
EMBEDDING = "tok_embeddings.weight"
LAYER = {
    "attention_norm.weight": Rule("attention_norm"),
    "attention.wq.weight": Rule("q", ROWS),
    "attention.wk.weight": Rule("k", ROWS),
    "attention.wv.weight": Rule("v", ROWS),
    "attention.wo.weight": Rule("o", COLUMNS),
    "ffn_norm.weight": Rule("mlp_norm"),
    "feed_forward.w1.weight": Rule("gate", ROWS),
    "feed_forward.w3.weight": Rule("up", ROWS),
    "feed_forward.w2.weight": Rule("down", COLUMNS),
}
TABLE = {
    "norm.weight": Rule("final_norm"),
    "output.weight": Rule("head", ROWS),
    EMBEDDING: Rule("embed", ROWS),
    **with_prefix("layers.{layer}.", LAYER),
}
KEYS = {
    "hidden_size": "dim",
    "num_layers": "n_layers",
    "num_heads": "n_heads",
    "num_kv_heads": "n_kv_heads",
    "vocab_size": "vocab_size",
    "norm_eps": "norm_eps",
    "rope_theta": "rope_theta",
}
_SCALING_KEYS = {
    "rope_factor": "rope_scaling_factor",
    "rope_high_freq_factor": "rope_high_freq_factor",
}
_LLAMA3_VOCABULARY = 128000
_REFUSED = {
    "quantization_args": "quantised weights",
    "quantization": "quantised weights",
    "lora_args": "LoRA adapters",
    "lora": "LoRA adapters",
    "moe_args": "Llama 4",
    "vision_args": "a vision model",
    "vision_encoder": "a vision model",
    "yarn": "the RoPE type yarn",
    "llama_4_scaling": "attention scaling",
}


_REQUIRED_VALUES = {
    "activation": "silu",
    "causal": True,
    "model_type": "transformer",
    "use_qk_norm": False,
}
_RECOGNISED_KEYS = {*KEYS.values(), *_SCALING_KEYS.values(), *_REFUSED, *_REQUIRED_VALUES}
_RECOGNISED_KEYS |= {
    "_sliding_window",
    "sliding_window",
    "max_position_embeddings",
    "tied_embeddings",
    "moe",
}
_RECOGNISED_KEYS |= {"use_scaled_rope", "max_batch_size", "max_seq_len"}
_RECOGNISED_KEYS |= {
    "ffn_dim_multiplier",
    "head_dim",
    "hidden_dim",
    "multiple_of",
}  # the shapes show these


def read_params(root: Place) -> dict[str, Any]:
    """Read params.json, if there is one, and refuse the features that are not supported."""
    params = read_json(root / PARAMS) if existing(root, PARAMS) else {}
    for key, what in _REFUSED.items():
        if params.get(key):
            raise CkptflowError(
                f"{root / PARAMS} describes {what} ({key}), which is not supported."
            )
    for key, value in _REQUIRED_VALUES.items():
        if params.get(key) not in (None, value):
            raise CkptflowError(
                f"{root / PARAMS} has {format_setting(key, params[key])}, which no supported "
                "family has."
            )
    if params.get("vocab_size") == -1:  # LLaMA 1 and Llama 2 leave it to the tokenizer
        del params["vocab_size"]
    return params


def params_settings(params: dict[str, Any], root: Place) -> Settings:
    """Return the settings that Meta's and Mistral's params.json store alike."""
    settings = pick_settings(params, KEYS | _SCALING_KEYS | {"tied_embeddings": "tied_embeddings"})
    if params.get("use_scaled_rope"):
        settings["rope_type"] = "llama3"
    window = params.get("sliding_window") or params.get("_sliding_window")
    windows = window if isinstance(window, list) else [window]  # a list repeats over the layers
    if any(each != windows[0] for each in windows):
        raise CkptflowError(
            f"{root / PARAMS} has {format_setting('sliding_window', window)}: windows that differ "
            "by layer are not supported."
        )
    if windows and windows[0]:
        settings["sliding_window"] = windows[0]
    return settings


def params_implied(params: dict[str, Any]) -> Settings:
    """Return the settings that a params.json means where it has no key for them."""
    if not params:
        return {}
    context = pick_settings(params, {"context_length": "max_position_embeddings"})
    return {"rope_type": "default", "sliding_window": None} | context


def unknown_params(params: dict[str, Any]) -> list[UnknownSetting]:
    return unknown_settings(params, _RECOGNISED_KEYS, PARAMS)


def describe_unusual_head_dim(arch: Decoder) -> Iterator[str]:
    """Describe a head_dim other than hidden_size / num_heads.

    Meta's and MindFormers' loaders assume that size.
    """
    head_dim = arch.settings["head_dim"]
    if head_dim * arch.settings["num_heads"] != arch.hidden_size:
        yield f"head_dim={head_dim}, which is not hidden_size / num_heads"


class Meta(Layout):
    name = "meta"
    group = "meta"
    architectures = (Decoder,)
    can_choose_state_dict = True
    layer_blocks = (Attention, GatedMlp)
    option_names: ClassVar[tuple[str, ...]] = ("tp", "embedding_split")
    rotary = "pairs"
    supported_settings = frozenset({*KEYS, "head_dim", "ffn_size", "rope_type=llama3"})
    sidecar_settings = frozenset(
        {"model_type", "context_length", "tied_embeddings", "rope_factor", "num_kv_heads"}
    )
    file_name = "consolidated.{:02d}.pth"

    def table(self, arch: Decoder | None, options: Options) -> Table:
        axis = COLUMNS if options.embedding_split == "width" else ROWS
        return TABLE | {EMBEDDING: Rule("embed", axis)}

    def entries(self, arch: Decoder, options: Options) -> Iterable[Entry]:
        return expand(
            self.rules(arch, options), arch, options, place_by_tensor_rank(self.file_name)
        )

    def find(self, folder: Place) -> list[Place]:
        return numbered(folder, self.file_name)

    def read(self, files: list[Place], root: Place, known: Settings) -> ParsedFiles:
        """Read the shards and params.json.

        ``known`` has the settings from outside the weight files: the user's, the base model's and
        ckptflow.json's.
        """
        notes: list[str] = []
        ranks = [
            strip_wrappers(read_state_dict(path, notes, self.state_dict), path) for path in files
        ]
        params = read_params(root)
        options = _detect_split(ranks[0], files)
        measured = measure(self.table(None, options), Decoder, ranks[0], len(files))
        settings = params_settings(params, root)
        if params:
            settings = {"rope_theta": 1e4, "rope_type": "default"} | settings
        one_head_each = settings.get("num_kv_heads") == len(files)
        if one_head_each and known.get("num_kv_heads") in _divisors(len(files)):
            # More shards than KV heads: params.json counts each copy of a head.
            settings["num_kv_heads"] = known["num_kv_heads"]
            options = replace(options, kv_copies=len(files) // int(known["num_kv_heads"]))
        return ParsedFiles(
            architecture_class=Decoder,
            stored={self.file_name.format(rank): tensors for rank, tensors in enumerate(ranks)},
            measured=measured,
            settings=settings,
            config=PARAMS,
            implied=params_implied(params),
            defaults={
                "tied_embeddings": False,
                "context_length": _guess_context_length(known | settings),
            },
            unknown_settings=unknown_params(params),
            options=options,
            notes=notes,
        )

    def unsupported_values(self, arch: Decoder) -> Iterator[str]:
        yield from describe_unusual_head_dim(arch)
        if arch.rope.rope_type == "llama3" and arch.rope.rope_factor not in (8, 32):
            yield f"rope_factor={arch.rope.rope_factor:g}"

    def tp_problem(self, arch: Decoder, options: Options) -> str | None:
        counts = arch.tp_dimensions() | {"tokens": arch.vocab_size}
        if options.tp % arch.settings["num_kv_heads"]:  # at a multiple, ranks get copies of a head
            counts["KV heads"] = arch.settings["num_kv_heads"]
        return find_undivided(counts, options.tp)

    def complete_options(self, arch: Decoder, options: Options) -> Options:
        """Fill in how often each KV head is copied, and how TP splits the embedding.

        Meta splits it by columns up to Llama 2, and by rows since.
        """
        is_before_llama3 = arch.rope.rope_theta in (1e4, 1e6) and arch.rope.rope_type == "default"
        usual = "width" if is_before_llama3 and arch.vocab_size < _LLAMA3_VOCABULARY else "vocab"
        return replace(
            options,
            embedding_split=(options.embedding_split or usual) if options.tp > 1 else None,
            kv_copies=max(options.tp // arch.settings["num_kv_heads"], 1),
        )

    def package(self, description: Description, options: Options, items: Items) -> Package:
        arch = description.arch
        assert isinstance(arch, Decoder)
        params = as_config(arch.settings, KEYS) | ffn_params(arch)
        params["n_kv_heads"] *= options.kv_copies
        if params["n_kv_heads"] == arch.settings["num_heads"]:
            del params["n_kv_heads"]
        warnings = []
        if arch.rope.rope_type == "llama3":
            params["use_scaled_rope"] = True
            if arch.rope.rope_factor != 8:
                warnings.append(
                    f"params.json cannot store the RoPE factor {arch.rope.rope_factor:g}, and "
                    "Meta's code uses 8, as it does for Meta's own Llama 3.2. ckptflow.json "
                    "keeps it."
                )
        weights = [one_file(name, "torch", of_shard) for name, of_shard in by_file(items).items()]
        return Package(weights, {PARAMS: json_bytes(params)}, warnings)


class MetaMerged(Meta):
    name = "meta_merged"
    option_names = ()
    file_name = "merged.pth"

    def find(self, folder: Place) -> list[Place]:
        return existing(folder, self.file_name)

    def recognizes(self, keys: Collection[str]) -> bool:
        return EMBEDDING in keys and "layers.0.attention.wq.weight" in keys


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _detect_split(tensors: dict[str, Tensor], files: list[Place]) -> Options:
    """Return how the shards are split, and raise an error if one is missing."""
    shapes = {key: tensor.shape for key, tensor in tensors.items() if len(tensor.shape) == 2}
    # A shard of wq has hidden_size / TP rows.
    q_rows, hidden_size = shapes.get("layers.0.attention.wq.weight", (0, 0))
    if q_rows and hidden_size % q_rows == 0:
        require_ranks(files, hidden_size // q_rows)
    if len(files) == 1:
        return Options()
    _, embedding_width = shapes.get(EMBEDDING, (0, 0))
    split: Literal["vocab", "width"] = "vocab" if embedding_width == hidden_size else "width"
    return Options(tp=len(files), embedding_split=split)


def _guess_context_length(settings: Settings) -> int:
    """Return the context length of the Meta release that has this RoPE and epsilon."""
    if settings.get("rope_type") == "llama3":
        return 131072
    if settings.get("rope_theta") == 5e5:  # Llama 3
        return 8192
    if settings.get("rope_theta") == 1e6:  # Code Llama
        return 16384
    return 2048 if settings.get("norm_eps") == 1e-6 else 4096  # LLaMA 1, or Llama 2


def ffn_params(arch: Decoder) -> dict[str, Any]:
    """Return the keys of params.json from which Meta's code computes this model's MLP size.

    It takes 8/3 of the hidden size, multiplies by ``ffn_dim_multiplier``, truncates, and rounds up
    to ``multiple_of``.
    """
    base, ffn_size = 8 * arch.hidden_size // 3, arch.settings["ffn_size"]
    rounded_up = (base + 255) // 256 * 256
    if rounded_up == ffn_size:
        return {"multiple_of": 256}
    if ffn_size >= base:
        return {"multiple_of": ffn_size}
    # The 0.5 keeps a float error from being truncated to ffn_size - 1.
    return {"multiple_of": ffn_size, "ffn_dim_multiplier": (ffn_size + 0.5) / base}
