"""What Megatron's two checkpoint formats share."""

from collections.abc import Iterable
from typing import Any

from ckptflow.families import Clip, Decoder
from ckptflow.layouts.base import Companions, Layout, find_undivided
from ckptflow.layouts.checkpoint import ExtraFile, Options
from ckptflow.layouts.megatron import (
    folders,
    model_args,
    stacks,
    tables,
    tokenizer_config,
)
from ckptflow.layouts.openai_clip import VISION_ENCODER_SETTINGS
from ckptflow.model.architecture import Architecture
from ckptflow.model.rule import Rules
from ckptflow.storage import Place


class MegatronLayout(Layout):
    group = "megatron"
    layer_blocks = None
    sidecar_settings = frozenset({
        "model_type", "activation", "image_size", "window_rope_theta", "scores_tokens",
        "mtp_repeats_vocabulary",
    })  # fmt: skip

    @property
    def allowed_settings(self) -> frozenset[str]:
        # VISION_ENCODER_SETTINGS lists the only activations that CLIP may have.
        in_sidecar = self.sidecar_settings - {"activation"}
        return model_args.supported_settings() | VISION_ENCODER_SETTINGS | in_sidecar

    def rules(self, arch: Decoder | Clip, options: Options) -> Rules:
        return tables.rank_file_rules(arch, options.norms, options.mtp_name)

    def stores_ties(self, options: Options) -> bool:
        """Return whether a tied head is saved too: a pipeline's last stage has its own copy."""
        return options.pp > 1

    def root(self, path: Place) -> Place:
        return folders.settings_folder(path)

    def common_state(self, files: list[Place]) -> tuple[dict[Any, Any], Place]:
        """Return what was saved beside the model, and the iteration's folder."""
        return {}, files[0].parent

    def companions(self, files: list[Place], root: Place) -> Companions:
        state, folder = self.common_state(files)
        return stacks.companions(stacks.read_args(state), folder, root)

    def select_components(self, arch: Architecture) -> Architecture:
        return arch.vision_encoder_alone() if isinstance(arch, Clip) else arch

    def supported_extra_files(self, files: dict[str, ExtraFile]) -> dict[str, ExtraFile]:
        return tokenizer_config.make_self_contained(files)

    def optional_settings(self, options: Options) -> frozenset[str]:
        return frozenset({"text_num_heads"})

    def unsupported_values(self, arch: Decoder | Clip) -> Iterable[str]:
        return model_args.unsupported_values(arch) if isinstance(arch, Decoder) else ()

    def tp_problem(self, arch: Decoder | Clip, options: Options) -> str | None:
        if problem := super().tp_problem(arch, options):
            return problem
        if isinstance(arch, Clip):
            return None
        tp, transformer_engine = options.tp, options.norms != "local"
        for block in arch.distinct_blocks():
            kv_groups = (arch.settings | block.settings)["num_kv_heads"]
            if tp % kv_groups and kv_groups % tp:
                return f"neither divides nor is a multiple of the {kv_groups} KV groups"
            sizes = block.megatron.tp_dimensions(block, transformer_engine)
            if problem := find_undivided(sizes, tp):
                return problem
        return None
