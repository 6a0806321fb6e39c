from ckptflow.layouts.checkpoint import Model
from ckptflow.source.rename import in_rotary_order
from tasks.base import Packed, pack, step


@step(cached=True)
def permute_heads(model: Packed[Model], order: str) -> Packed[Model]:
    """Put each head's q and k rows in the target's rotary order."""
    return pack(in_rotary_order(model.open(Model), order))
