"""What Megatron's two checkpoint formats share."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ckptflow.errors import CkptflowError
from ckptflow.families import AnyArchitecture, Clip, Decoder
from ckptflow.families.base import Facts
from ckptflow.layouts.base import Found, Layout
from ckptflow.layouts.megatron import arguments, folders, tables
from ckptflow.layouts.openai_clip import openai_defaults
from ckptflow.layouts.table import Table, measure
from ckptflow.model import Options, StoredTensors
from ckptflow.tensors.recipes import Tensor


class MegatronLayout(Layout):
    source = "megatron"

    def table(self, arch: Decoder | Clip, options: Options) -> Table:
        return tables.table_of(arch, options.norms)

    def stores_ties(self, options: Options) -> bool:
        return options.pp > 1

    def root(self, path: Path) -> Path:
        return folders.run_folder(path)

    def kept(self, arch: AnyArchitecture) -> AnyArchitecture:
        return arch.tower() if isinstance(arch, Clip) else arch

    def needless_facts(self, options: Options) -> frozenset[str]:
        return frozenset({"text_num_heads"})

    def obstacles(self, arch: Decoder | Clip) -> Iterable[str]:
        return arguments.obstacles(arch)

    def tp_problem(self, arch: Decoder | Clip, options: Options) -> str | None:
        tp, groups = options.tp, arch.num_kv_heads
        if problem := super().tp_problem(arch, options):
            return problem
        if tp % groups and groups % tp:
            return f"neither divides nor is a multiple of the {groups} KV groups"
        # Above the number of groups, the fused rows are cut evenly, even through a head.
        if isinstance(arch, Decoder) and (fused := arch.q_size + 2 * arch.kv_size) % tp:
            return f"does not divide the {fused} fused QKV rows"
        return None


def found_clip(
    stored: StoredTensors, first: dict[str, Tensor], args: dict[str, Any], options: Options
) -> Found:
    facts = measure(tables.clip_table(options.norms), Clip, first, options.tp)
    facts |= arguments.clip_facts(args)
    defaults = openai_defaults(facts)
    return Found(family=Clip, stored=stored, facts=facts, defaults=defaults, options=options)


def found_decoder(
    stored: StoredTensors,
    first: dict[str, Tensor],
    args: dict[str, Any],
    options: Options,
    where: Path,
) -> Found:
    """``first`` is the first stage's tensors on rank 0, which fill in what ``args`` lacks."""
    keys = {key.rpartition("/")[2] for tensors in stored.values() for key in tensors}
    experts = "decoder.layers.0.mlp.router.weight" in keys
    facts: Facts = measure(tables.decoder_table(options.norms, experts), Decoder, first, options.tp)
    if not (padded := facts.pop("vocab_size", None)):
        raise CkptflowError(f"{where} has no {tables.EMBEDDING}, so it is no Megatron-Core GPT.")
    facts["num_layers"] = sum(options.stage_layers)
    from_args = arguments.decoder_facts(args, where)
    if from_args.get("num_layers", facts["num_layers"]) != facts["num_layers"]:
        raise CkptflowError(
            f"{where} holds {facts['num_layers']} layers, but its args say "
            f"{from_args['num_layers']}. A pipeline stage or virtual stage is missing."
        )
    if "num_heads" in from_args:
        facts.pop("head_dim", None)
    return Found(
        family=Decoder,
        stored=stored,
        facts=facts | from_args,
        defaults={"context_length": 4096, "tied_embeddings": "output_layer.weight" not in keys},
        placeholders={"vocab_size": padded},
        options=replace(options, padded_vocab=padded),
    )
