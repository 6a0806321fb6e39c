"""Mistral's own layout: Meta's names and rotary order, in one file, with explicit sizes."""

from collections.abc import Iterator
from pathlib import Path

from ckptflow.containers.state_dict import read_state_dict, unwrapped
from ckptflow.families.base import Facts
from ckptflow.families.decoder import Decoder
from ckptflow.files import json_bytes
from ckptflow.layouts import meta
from ckptflow.layouts.base import (
    Found,
    Items,
    Layout,
    Package,
    as_config,
    existing,
    one_file,
    stated,
)
from ckptflow.layouts.table import Table, measure, table
from ckptflow.model import Description, Options

FILE = "consolidated.safetensors"
TABLE = meta.TABLE | table(
    "layers.{layer}.feed_forward.",
    {
        "gate.weight": "router",
        "experts.{expert}.w1.weight": "expert_gate",
        "experts.{expert}.w3.weight": "expert_up",
        "experts.{expert}.w2.weight": "expert_down",
    },
)
KEYS = meta.KEYS | {"head_dim": "head_dim", "ffn_size": "hidden_dim"}
MOE_KEYS = {"num_experts": "num_experts", "experts_per_token": "num_experts_per_tok"}


class Mistral(Layout):
    name = "mistral"
    source = "meta"
    families = (Decoder,)
    rotary = "pairs"

    def table(self, arch: Decoder, options: Options) -> Table:
        return TABLE

    def find(self, folder: Path) -> list[Path]:
        older = existing(folder, "consolidated.00.pth")
        if older and "hidden_dim" in meta.read_params(folder):
            return older
        return existing(folder, FILE)

    def read(self, files: list[Path], root: Path, known: Facts) -> Found:
        notes: list[str] = []
        tensors = unwrapped(read_state_dict(files[0], notes), files[0])
        # A missing rope_theta stays unstated: Mistral's code takes 1e6, and its first model 1e4.
        params = meta.read_params(root)
        facts = measure(TABLE, Decoder, tensors) | stated(params, KEYS)
        facts |= stated(params, {"sliding_window": "sliding_window"})
        facts |= stated(params.get("moe") or {}, MOE_KEYS)
        defaults = {
            "model_type": "mixtral" if facts.get("num_experts") else "mistral",
            "tied_embeddings": False,
            "context_length": params.get("max_position_embeddings", 32768),
        }
        return Found(
            family=Decoder, stored={"": tensors}, facts=facts, defaults=defaults, notes=notes
        )

    def obstacles(self, arch: Decoder) -> Iterator[str]:
        if arch.rope_type != "default":
            yield f"{arch.rope_type} RoPE scaling"

    def package(self, about: Description, options: Options, items: Items) -> Package:
        arch = about.arch
        assert isinstance(arch, Decoder)
        params = as_config(arch, KEYS)
        if arch.sliding_window:
            params["sliding_window"] = arch.sliding_window
        if arch.num_experts:
            params["moe"] = as_config(arch, MOE_KEYS)
        return Package([one_file(FILE, "safetensors", items)], {meta.PARAMS: json_bytes(params)})
