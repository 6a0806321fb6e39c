"""MindFormers' Llama. The names look like Meta's, but the rotary order is Hugging Face's."""

from collections.abc import Collection, Iterator

from ckptflow.base.errors import CkptflowError
from ckptflow.blocks.attention import Attention
from ckptflow.blocks.mlp import GatedMlp
from ckptflow.containers.state_dict import read_state_dict, strip_wrappers
from ckptflow.families import Decoder
from ckptflow.layouts import meta
from ckptflow.layouts.base import (
    Items,
    Layout,
    Package,
    ParsedFiles,
    existing,
    main_dtype,
    one_file,
)
from ckptflow.layouts.checkpoint import Description, Options
from ckptflow.layouts.configs import unknown_settings
from ckptflow.layouts.hf.rope import LLAMA3_KEYS
from ckptflow.layouts.measuring import measure
from ckptflow.model.config import as_config, get_typed, pick_settings
from ckptflow.model.rule import Table, as_rules, with_prefix
from ckptflow.model.settings import Settings
from ckptflow.storage import Place
from ckptflow.storage.files import json_bytes, read_json

FILE, CONFIG = "model.ckpt", "mindformers_config.json"
EMBEDDING = "model.tok_embeddings.embedding_weight"
TABLE = {
    **as_rules(
        {EMBEDDING: "embed", "model.norm_out.weight": "final_norm", "lm_head.weight": "head"}
    ),
    **with_prefix("model.layers.{layer}.", meta.LAYER),
    **with_prefix("model.layers.{layer}.attention.", {f"w{n}.bias": f"{n}_bias" for n in "qkv"}),
}
# The config holds keyword arguments of MindFormers' LlamaConfig.
KEYS = {
    "hidden_size": "hidden_size",
    "num_layers": "num_layers",
    "num_heads": "num_heads",
    "num_kv_heads": "n_kv_heads",
    "ffn_size": "intermediate_size",
    "vocab_size": "vocab_size",
    "norm_eps": "rms_norm_eps",
    "rope_theta": "theta",
    "context_length": "max_position_embedding",
    "qkv_bias": "qkv_has_bias",
}
# Not pad_token_id: many models pad with their end-of-turn token, which must not be masked.
_TOKEN_IDS = {key: key for key in ("bos_token_id", "eos_token_id")}
_RECOGNISED_KEYS = {
    *KEYS.values(),
    *_TOKEN_IDS,
    "extend_method",
    "scaling_factor",
    "tie_word_embeddings",
}
_RECOGNISED_KEYS |= {
    "batch_size", "compute_dtype", "embedding_init_type", "ffn_dim_multiplier", "fused_rms_norm",
    "layernorm_compute_type", "multiple_of", "pad_token_id", "param_init_type", "residual_dtype",
    "rotary_dtype", "seq_length", "softmax_compute_type", "type", "use_flash_attention", "use_past",
    "use_rope_slice",
}  # fmt: skip
_PADDING_NOTE = (
    "MindFormers masks every input token that equals its pad_token_id, 0 by default. "
    "Set that to an id that your text never has."
)


class MindSpore(Layout):
    name = "mindspore"
    group = "mindspore"
    architectures = (Decoder,)
    can_choose_state_dict = True
    layer_blocks = (Attention, GatedMlp)
    supported_settings = frozenset({*KEYS, *LLAMA3_KEYS, "head_dim", "rope_type=llama3"})
    sidecar_settings = frozenset({"model_type", "tied_embeddings"})

    def table(self, arch: Decoder, options: Options) -> Table:
        return TABLE

    def find(self, folder: Place) -> list[Place]:
        return existing(folder, FILE) if existing(folder, CONFIG) else []

    def recognizes(self, keys: Collection[str]) -> bool:
        return EMBEDDING in keys

    def read(self, files: list[Place], root: Place, known: Settings) -> ParsedFiles:
        """Read the .ckpt file, without its training state, and MindFormers' config.

        ``known`` has the settings from outside the weight files: the user's, the base model's and
        ckptflow.json's.
        """
        notes: list[str] = []
        tensors = strip_wrappers(read_state_dict(files[0], notes, self.state_dict), files[0])
        # Training appends scalars such as epoch_num, and the optimizer's moments.
        if state := [key for key in tensors if not key.startswith(("model.", "lm_head."))]:
            notes.append(f"Skipped {len(state)} entries of training state, such as {state[0]}.")
            for key in state:
                del tensors[key]
        config = read_json(root / CONFIG) if existing(root, CONFIG) else {}
        settings = pick_settings(config, KEYS)
        if config.get("tie_word_embeddings"):
            settings["tied_embeddings"] = True
        if (known | settings).get("tied_embeddings") and EMBEDDING in tensors:
            tensors.setdefault("lm_head.weight", tensors[EMBEDDING])  # a tied model saves no head
        method = config.get("extend_method", "None")
        if method == "LLAMA3":
            scaling = get_typed(config, "scaling_factor", dict, root / CONFIG)
            settings |= {"rope_type": "llama3"} | pick_settings(scaling, LLAMA3_KEYS)
        elif method != "None":
            raise CkptflowError(f"{root / CONFIG}: the RoPE type {method} is not supported.")
        return ParsedFiles(
            architecture_class=Decoder,
            stored={"": tensors},
            measured=measure(TABLE, Decoder, tensors),
            settings=settings,
            config=CONFIG,
            implied={"rope_type": "default", "sliding_window": None} if config else {},
            defaults={"tied_embeddings": False, "context_length": 2048},
            unknown_settings=unknown_settings(config, _RECOGNISED_KEYS, CONFIG),
            hf_config=pick_settings(config, _TOKEN_IDS),
            notes=notes,
        )

    def unsupported_values(self, arch: Decoder) -> Iterator[str]:
        return meta.describe_unusual_head_dim(arch)

    def package(self, description: Description, options: Options, items: Items) -> Package:
        arch = description.arch
        assert isinstance(arch, Decoder)
        # State the token ids and dtype: MindFormers defaults to LLaMA 1's ids and to float16.
        config = as_config(arch.settings, KEYS) | pick_settings(
            description.attachments.hf_config, _TOKEN_IDS
        )
        config |= dict.fromkeys(("param_init_type", "compute_dtype"), main_dtype(items))
        if arch.rope.rope_type == "llama3":
            config |= {
                "extend_method": "LLAMA3",
                "scaling_factor": as_config(arch.settings, LLAMA3_KEYS),
            }
        weights = [one_file(FILE, "mindspore", items)]
        return Package(weights, {CONFIG: json_bytes(config)}, notes=[_PADDING_NOTE])
