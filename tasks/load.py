from ckptflow.model import Checkpoint
from ckptflow.request import Source
from ckptflow.source import load as engine
from ckptflow.source.locate import Location
from tasks.base import Packed, pack, step


@step(cached=True)
def load(location: Packed[Location], source: Packed[Source]) -> Packed[Checkpoint]:
    """Read headers and configs, and settle the architecture."""
    return pack(engine.load(location.open(Location), source.open(Source)))
