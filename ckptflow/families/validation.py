"""Finds misspelt names in a family and its blocks, which could otherwise be ignored in silence."""

from collections.abc import Collection, Iterable, Iterator

from ckptflow.blocks import COMMON_BLOCKS
from ckptflow.families.decoder import setting_table
from ckptflow.families.family import Family
from ckptflow.model.block import Block
from ckptflow.model.rule import ShortTable, as_rules

# Every family's config is read for these, although no setting has them as its key.
_ALWAYS_READ = ("rope_parameters", "num_experts", "num_local_experts")


def list_mistakes(family: Family) -> Iterator[str]:
    """Describe each name of a setting, a tensor or a config key that refers to nothing."""
    settings = setting_table(family).types
    named_settings = [*family.fixed_settings, *family.config_settings]
    named_settings += family.config_aliases.values()
    for block in family.all_blocks:
        named_settings += [*block.megatron.args, *block.megatron.other_settings]
        yield from _list_block_mistakes(block)
    yield from _describe_unknown(named_settings, settings, "is no setting")

    read_keys = {*_ALWAYS_READ, *family.all_config_keys.values(), *family.fixed_config}
    read_keys |= {key for mapping in family.config_mappings for key in mapping.keys}
    yield from _describe_unknown(
        family.config_defaults, read_keys, "is in config_defaults, and nothing reads it"
    )
    tensors = [family.tensor_names, family.outer_tensor_names]
    for block in family.all_blocks:
        tensors += [block.hf.tensors, block.megatron.tensors]
    # A block may inherit a mapping with rules for tensors that only another built-in block has.
    declared = {name for block in (*COMMON_BLOCKS, *family.all_blocks) for name in block.TENSORS}
    yield from _describe_unknown(_list_tensor_names(tensors), declared, "is in no block's TENSORS")


def _list_block_mistakes(block: type[Block]) -> Iterator[str]:
    attributes = {*dir(block), *block.setting_types()}
    used = [
        name
        for spec in block.TENSORS.values()
        for name in (*spec.axes, spec.when, spec.keeps_float32)
        if name and isinstance(name, str)
    ]
    yield from _describe_unknown(used, attributes, f"is no field or property of {block.__name__}")
    for flag in block.megatron.flags:
        if not flag.isidentifier():
            yield f"the flag {flag} must be spelt as its argument is, with underscores"


def _list_tensor_names(tables: Iterable[ShortTable]) -> list[str]:
    return [name for table in tables for rule in as_rules(table).values() for name in rule.names]


def _describe_unknown(names: Iterable[str], known: Collection[str], problem: str) -> list[str]:
    return [f"{name} {problem}" for name in sorted(set(names)) if name not in known]
