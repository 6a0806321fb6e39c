"""The CLIP vision encoder as the state_dict_tp_N.pt files that Megatron's LLaVA example loads."""

from collections.abc import Iterable

from msgspec.structs import replace

from ckptflow.containers.state_dict import read_state_dict, strip_wrappers
from ckptflow.families import Clip
from ckptflow.layouts.base import (
    Items,
    Package,
    ParsedFiles,
    by_file,
    numbered,
    one_file,
    require_ranks,
)
from ckptflow.layouts.checkpoint import Description, Options
from ckptflow.layouts.megatron import key_variants, tables
from ckptflow.layouts.megatron.base import MegatronLayout
from ckptflow.layouts.megatron.ranks import vision_encoder_note
from ckptflow.layouts.megatron.reading import parse_clip
from ckptflow.layouts.table import Entry, expand, place_by_tensor_rank
from ckptflow.model.settings import Settings
from ckptflow.storage import Place

FILE = "state_dict_tp_{}.pt"


class MegatronClip(MegatronLayout):
    name = "megatron_clip"
    architectures = (Clip,)
    option_names = ("tp", "norms")
    sidecar_settings = frozenset({"num_heads", "norm_eps", "activation", "image_size"})
    default_dtype = "float32"

    def entries(self, arch: Clip, options: Options) -> Iterable[Entry]:
        rules = [(f"model/{key}", rule) for key, rule in self.rules(arch, options)]
        return expand(rules, arch, options, place_by_tensor_rank(FILE))

    def find(self, folder: Place) -> list[Place]:
        return numbered(folder, FILE)

    def read(self, files: list[Place], root: Place, known: Settings) -> ParsedFiles:
        ranks = []
        for path in files:
            saved = strip_wrappers(read_state_dict(path, []), path)
            ranks.append(key_variants.normalize_keys(saved, local_experts=0))
        projection = ranks[0].get("decoder.layers.0.self_attention.linear_proj.weight")
        if projection and len(projection.shape) == 2 and projection.size:
            hidden_size, shard_columns = projection.shape  # a shard has hidden_size / TP columns
            require_ranks(files, hidden_size // shard_columns)
        stored = {
            FILE.format(rank): {f"model/{key}": tensor for key, tensor in tensors.items()}
            for rank, tensors in enumerate(ranks)
        }
        options = Options(tp=len(files), norms=tables.detect_norms(ranks[0]))
        return parse_clip(stored, ranks[0], {}, options)

    def complete_options(self, arch: Clip, options: Options) -> Options:
        return replace(options, norms=options.norms or "local")

    def package(self, description: Description, options: Options, items: Items) -> Package:
        assert isinstance(description.arch, Clip)
        weights, te_weight = [], tables.te_weight_pattern(description.arch)
        for name, rank_items in by_file(items).items():
            entries = (entry for entry, _ in rank_items)
            states = tables.list_extra_states(te_weight, entries, options.norms)
            weights.append(one_file(name, "torch", rank_items, nones=tables.as_key_paths(states)))
        return Package(weights, notes=[vision_encoder_note(description.arch, options)])
