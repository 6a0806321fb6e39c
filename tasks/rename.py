from ckptflow.layouts.checkpoint import Checkpoint, Model
from ckptflow.source import rename as engine
from tasks.base import Packed, pack, step


@step(cached=True)
def rename(checkpoint: Packed[Checkpoint]) -> Packed[Model]:
    """Join ranks, unfuse, trim padding, and check that nothing is missing or left over."""
    return pack(engine.rename(checkpoint.open(Checkpoint)))
