"""What Megatron's two checkpoint formats share."""

from collections.abc import Iterable
from typing import Any

from ckptflow.families import Clip, Decoder
from ckptflow.families.base import Architecture
from ckptflow.layouts.base import Companions, Layout, undivided
from ckptflow.layouts.checkpoint import ExtraFile, Options
from ckptflow.layouts.megatron import arguments, folders, stacks, tables, tokenizer_config
from ckptflow.layouts.openai_clip import VISION_ENCODER_SETTINGS
from ckptflow.layouts.table import Table
from ckptflow.storage import Place


class MegatronLayout(Layout):
    group = "megatron"
    supported_settings = arguments.STATES | VISION_ENCODER_SETTINGS
    sidecar_settings = frozenset(
        {"model_type", "activation", "image_size", "window_rope_theta", "scores_tokens"}
        | {"mtp_repeats_vocabulary"}
    )

    def table(self, arch: Decoder | Clip, options: Options) -> Table:
        return tables.table_of(arch, options.norms)

    def stores_ties(self, options: Options) -> bool:
        return options.pp > 1

    def root(self, path: Place) -> Place:
        return folders.settings_folder(path)

    def common_state(self, files: list[Place]) -> tuple[dict[Any, Any], Place]:
        """What was saved beside the model, and the iteration's folder."""
        return {}, files[0].parent

    def companions(self, files: list[Place], root: Place) -> Companions:
        state, folder = self.common_state(files)
        return stacks.companions(stacks.read_args(state), folder, root)

    def kept(self, arch: Architecture) -> Architecture:
        return arch.tower() if isinstance(arch, Clip) else arch

    def extra_files(self, files: dict[str, ExtraFile]) -> dict[str, ExtraFile]:
        return tokenizer_config.make_self_contained(files)

    def optional_settings(self, options: Options) -> frozenset[str]:
        return frozenset({"text_num_heads"})

    def unsupported_values(self, arch: Decoder | Clip) -> Iterable[str]:
        return arguments.unsupported_values(arch)

    def tp_problem(self, arch: Decoder | Clip, options: Options) -> str | None:
        tp, groups = options.tp, arch.num_kv_heads
        if problem := super().tp_problem(arch, options):
            return problem
        if tp % groups and groups % tp:
            return f"neither divides nor is a multiple of the {groups} KV groups"
        return undivided(_own_counts(arch, options), tp) if isinstance(arch, Decoder) else None


def _own_counts(arch: Decoder, options: Options) -> dict[str, int]:
    """What Megatron divides besides heads and MLP rows."""
    if not arch.kv_rank:
        # Above the number of groups, the fused rows are cut evenly, even through a head.
        queries = 2 * arch.q_size if arch.attention_gate else arch.q_size
        return {"fused QKV rows": queries + 2 * arch.kv_size}
    if options.norms == "local":
        return {"latent query rows": arch.q_rank, "latent key and value rows": arch.kv_down_size}
    return {}
