"""What Megatron's two checkpoint formats share."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError
from ckptflow.families import Clip, Decoder
from ckptflow.families.vision_family import VISION_SETTINGS, VisionFamily
from ckptflow.layouts import hf
from ckptflow.layouts.base import Companions, Layout
from ckptflow.layouts.checkpoint import ExtraFile, Options
from ckptflow.layouts.megatron import (
    folders,
    model_args,
    splits,
    stacks,
    tables,
    tokenizer_config,
    training_records,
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
        "mtp_repeats_vocabulary", *VISION_SETTINGS,
    })  # fmt: skip

    @property
    def allowed_settings(self) -> frozenset[str]:
        # VISION_ENCODER_SETTINGS lists the only activations that CLIP may have.
        in_sidecar = self.sidecar_settings - {"activation"}
        return model_args.supported_settings() | VISION_ENCODER_SETTINGS | in_sidecar

    def rules(self, arch: Decoder | Clip, options: Options) -> Rules:
        return tables.rank_file_rules(arch, options)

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
        return training_records.companions(training_records.read_args(state), folder, root)

    def recognizes_vision_encoder(
        self, family: VisionFamily, options: Options, keys: Iterable[str]
    ) -> bool:
        support = family.stacks.get(options.stack or "")
        prefixes = tuple(support.prefixes.values()) if support else ()
        return all(key.rpartition("/")[2].startswith(prefixes) for key in keys)

    def select_components(self, arch: Architecture) -> Architecture:
        return arch.vision_encoder_alone() if isinstance(arch, Clip) else arch

    def supported_extra_files(self, files: dict[str, ExtraFile]) -> dict[str, ExtraFile]:
        return tokenizer_config.make_self_contained(files)

    def optional_settings(self, options: Options) -> frozenset[str]:
        return frozenset({"text_num_heads"})

    def unsupported_values(self, arch: Decoder | Clip) -> Iterable[str]:
        return model_args.unsupported_values(arch) if isinstance(arch, Decoder) else ()

    def stack_problem(self, arch: Decoder | Clip, stack: str) -> str | None:
        title = stacks.STACKS[stack].title
        if not isinstance(arch, Decoder) or not arch.support_in(stack):
            return f"{title} does not have a {getattr(arch, 'hf_model_type', arch.TITLE)}"
        if arch.num_labels:
            return f"{title} builds a language model from its config, and this has a score head"
        support = stacks.get_support(arch, stack)
        if arch.mtp_layers and not support.has_mtp:
            return f"{title} cannot run its MTP layer, which source.skip=[mtp] leaves out"
        if ignored := list(stacks.list_unsupported_values(arch, stack)):
            return f"{title} ignores {' and '.join(ignored)}, and outputs would change"
        if lost := hf.list_unsupported_values(arch):
            return f"the config.json that {title} needs cannot store {' or '.join(lost)}"
        return None

    def tp_problem(self, arch: Decoder | Clip, options: Options) -> str | None:
        if problem := super().tp_problem(arch, options):
            return problem
        return splits.find_tp_problem(arch, options) if isinstance(arch, Decoder) else None

    def complete_split(self, arch: Decoder | Clip, options: Options) -> Options:
        """Check the EP and PP sizes, and return the options with what follows from the sizes."""
        if problem := self.ep_problem(arch, options):
            sizes = range(1, getattr(arch, "num_experts", 0) + 2)
            valid = ", ".join(str(n) for n in sizes if not self.ep_problem(arch, Options(ep=n)))
            raise CkptflowError(f"target.ep={options.ep} {problem}. Valid sizes: {valid}.")
        if options.stack and options.norms == "local":
            raise CkptflowError(
                f"target={options.stack} uses Transformer Engine. Leave target.norms out."
            )
        return replace(splits.complete_split(arch, options), norms=options.norms or "te")
