from ckptflow.layouts.checkpoint import Checkpoint
from ckptflow.source import load as engine
from ckptflow.source.locate import SourceFiles
from ckptflow.source.settings import Source
from tasks.base import Packed, pack, step


@step(cached=True)
def load(location: Packed[SourceFiles], source: Packed[Source]) -> Packed[Checkpoint]:
    """Read headers and configs, and settle the architecture."""
    return pack(engine.load(location.open(SourceFiles), source.open(Source)))
