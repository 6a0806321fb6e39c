"""Mistral's own layout: Meta's names and rotary order, with explicit sizes."""

from ckptflow.blocks.attention import Attention
from ckptflow.blocks.experts import Experts
from ckptflow.blocks.mlp import GatedMlp
from ckptflow.containers.state_dict import strip_wrappers
from ckptflow.families import Decoder
from ckptflow.layouts import meta
from ckptflow.layouts.base import Items, Layout, Package, ParsedFiles, existing, one_file
from ckptflow.layouts.checkpoint import Description, ExtraFile, Options
from ckptflow.layouts.configs import unknown_settings
from ckptflow.layouts.hf import shards
from ckptflow.layouts.measuring import measure
from ckptflow.model.config import as_config, get_typed, pick_settings
from ckptflow.model.rule import Table, with_prefix
from ckptflow.model.settings import Settings
from ckptflow.storage import Place
from ckptflow.storage.files import json_bytes

FILE = "consolidated.safetensors"
INDEX = FILE + ".index.json"
TABLE = meta.TABLE | with_prefix(
    "layers.{layer}.feed_forward.",
    {
        "gate.weight": "router",
        "experts.{expert}.w1.weight": "experts.{expert}.gate",
        "experts.{expert}.w3.weight": "experts.{expert}.up",
        "experts.{expert}.w2.weight": "experts.{expert}.down",
    },
)
KEYS = meta.KEYS | {"head_dim": "head_dim", "ffn_size": "hidden_dim"}
MOE_KEYS = {"num_experts": "num_experts", "experts_per_token": "num_experts_per_tok"}


class Mistral(Layout):
    name = "mistral"
    group = "meta"
    architectures = (Decoder,)
    layer_blocks = (Attention, GatedMlp, Experts)
    rotary = "pairs"
    supported_settings = frozenset({*KEYS, *MOE_KEYS, "sliding_window", "context_length"})
    sidecar_settings = frozenset({"model_type", "tied_embeddings"})

    def table(self, arch: Decoder, options: Options) -> Table:
        return TABLE

    def find(self, folder: Place) -> list[Place]:
        older = existing(folder, "consolidated.00.pth")
        # Meta uses this file name too, but its params.json has no hidden_dim.
        if older and "hidden_dim" in meta.read_params(folder):
            return older
        if single := existing(folder, FILE):
            return single
        if existing(folder, INDEX):
            return shards.listed_files(folder / INDEX)
        return shards.numbered_files(folder, "consolidated", ".safetensors")

    def read(self, files: list[Place], root: Place, known: Settings) -> ParsedFiles:
        notes: list[str] = []
        tensors = strip_wrappers(shards.read(files, root / INDEX, notes), files[0])
        # rope_theta gets no default: Mistral's code assumes 1e6, but its first model used 1e4.
        params = meta.read_params(root)
        moe = get_typed(params, "moe", dict, root / meta.PARAMS)
        measured = measure(TABLE, Decoder, tensors)
        settings = (
            meta.params_settings(params, root)
            | pick_settings(params, KEYS)
            | pick_settings(moe, MOE_KEYS)
        )
        if settings.get("tied_embeddings") and meta.EMBEDDING in tensors:
            tensors.setdefault("output.weight", tensors[meta.EMBEDDING])
        unknown = unknown_settings(moe, MOE_KEYS.values(), meta.PARAMS, "moe.")
        return ParsedFiles(
            architecture_class=Decoder,
            stored={"": tensors},
            measured=measured,
            settings=settings,
            config=meta.PARAMS,
            implied=meta.params_implied(params) | ({"normalize_router": True} if moe else {}),
            defaults={
                "model_type": "mixtral" if measured.get("num_experts") else "mistral",
                "tied_embeddings": False,
                "context_length": 32768,
            },
            unknown_settings=meta.unknown_params(params) + unknown,
            notes=notes,
        )

    def supported_extra_files(self, files: dict[str, ExtraFile]) -> dict[str, ExtraFile]:
        """Leave out a tokenizer's second copy, since Mistral's loader must find exactly one."""
        return {name: file for name, file in files.items() if not file.renamed}

    def package(self, description: Description, options: Options, items: Items) -> Package:
        arch = description.arch
        assert isinstance(arch, Decoder)
        params = as_config(arch.settings, KEYS) | {"max_position_embeddings": arch.context_length}
        if window := arch.settings["sliding_window"]:
            params["sliding_window"] = window
        if arch.num_experts:
            params["moe"] = as_config(arch.settings, MOE_KEYS)
        return Package([one_file(FILE, "safetensors", items)], {meta.PARAMS: json_bytes(params)})
