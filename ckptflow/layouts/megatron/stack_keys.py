"""Renames the keys of ckptflow's Megatron tables to a stack's or a HybridModel's, for writing.

``key_variants.py`` undoes each of these changes when it reads.
"""

import re
from collections.abc import Callable

from msgspec.structs import replace

from ckptflow.families import Decoder
from ckptflow.layouts.base import Items
from ckptflow.layouts.megatron import hybrid, stacks
from ckptflow.layouts.megatron.key_variants import LANGUAGE_MODEL
from ckptflow.tensors.recipes import interned

_LOCAL_EXPERT = re.compile(r"local_experts\.(\d+)\.(linear_fc[12])\.(weight|bias|_extra_state)")


def build_renamer(arch: Decoder, stack: str | None, is_torch_dist: bool) -> Callable[[str], str]:
    """Return the function that gives a key as the stack has it."""
    is_hybrid, is_unpaired = stacks.builds_hybrid_model(arch, stack), hybrid.is_unpaired(arch)
    is_wrapped = bool(arch.settings.get("hc_streams"))
    if stack is None and not is_hybrid:
        return lambda key: key
    in_rank_files = [
        pair for block in arch.family.blocks for pair in block.megatron.keys_in_rank_files.items()
    ]

    def rename(key: str) -> str:
        if stacks.VISION_KEY.match(key):
            return key
        if is_hybrid:
            key = hybrid.as_hybrid_key(key, is_unpaired, is_wrapped)
        if not is_torch_dist:  # there, experts have the same keys with and without grouped GEMM
            for usual, other in in_rank_files:
                key = key.replace(usual, other)
            key = _LOCAL_EXPERT.sub(_as_grouped_gemm, key)
        return LANGUAGE_MODEL + key if arch.vision_family else key

    return rename


def build_rank_file_renamer(arch: Decoder, stack: str | None) -> Callable[[str], str]:
    """Return the same for the keys of a rank file, which begin with their virtual chunk."""
    rename = build_renamer(arch, stack, is_torch_dist=False)

    def rename_in_chunk(key: str) -> str:
        chunk, _, name = key.partition("/")
        return f"{chunk}/{rename(name)}"

    return rename_in_chunk


def rename_in_rank_file(
    arch: Decoder, stack: str | None, items: Items, extra_states: list[str]
) -> tuple[Items, list[str]]:
    """Rename one rank's tensors and extra states."""
    rename = build_rank_file_renamer(arch, stack)
    renamed = [
        (entry, interned(replace(item, key=tuple(rename(entry.key).split("/")))))
        for entry, item in items
    ]
    return renamed, list(map(rename, extra_states))


def _as_grouped_gemm(match: re.Match[str]) -> str:
    expert, module, name = match.groups()
    return f"{module}.{name}" if name == "_extra_state" else f"{module}.{name}{expert}"
