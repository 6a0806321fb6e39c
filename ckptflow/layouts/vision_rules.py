"""The keys of a vision encoder and its projector: the publisher's, or a training stack's."""

from ckptflow.families import Decoder
from ckptflow.families.stack_support import AS_IN_MEGATRON, StackSupport
from ckptflow.families.vision_family import VISION_COMPONENTS
from ckptflow.model.block import Block
from ckptflow.model.rule import Rule, Rules, Table, limit_to_block


def list_vision_rules(arch: Decoder, support: StackSupport = AS_IN_MEGATRON) -> Rules:
    """Return a rule for each tensor outside the text model. By default the keys are its names."""
    rules: Rules = []
    for name, component in arch.components.items():
        if name not in VISION_COMPONENTS:
            continue
        placed = [(component.prefix, block) for block in component.blocks]
        for layer in component.layers[:1]:  # all are alike
            placed += [(component.prefix + component.layer_prefix, block) for block in layer]
        for prefix, block in placed:
            table = _block_table(block, is_rebuilt=name in support.rebuilt)
            rules += [
                (_in_stack(prefix + key, support), rule)
                for key, rule in limit_to_block(type(block), table, name)
            ]
    return rules


def _block_table(block: Block, is_rebuilt: bool) -> Table:
    if is_rebuilt:
        return block.megatron.rules(transformer_engine=True)
    return {name: Rule(name, no_extra_state=True) for name in block.TENSORS}


def _in_stack(key: str, support: StackSupport) -> str:
    for published, in_stack in support.prefixes.items():
        if key.startswith(published):
            return in_stack + key.removeprefix(published)
    return key
