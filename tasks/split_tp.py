from ckptflow.layouts.checkpoint import Model
from ckptflow.output.plan import Plan, split
from ckptflow.output.settings import Target
from tasks.base import Packed, pack, step


@step(cached=True)
def split_tp(model: Packed[Model], target: Packed[Target], slab_bytes: int) -> Packed[Plan]:
    """Fuse, pad, cut over the ranks, and give every byte its place in a file."""
    return pack(split(model.open(Model), target.open(Target), slab_bytes))
