from ckptflow.source import hub
from ckptflow.source.settings import Source
from tasks.base import Packed, pack, step


@step(cached=False)  # a branch may have moved; the Hub's own cache spares the download
def fetch(source: Packed[Source]) -> Packed[Source]:
    """Download one set of weights, and pin the commit."""
    return pack(hub.fetch(source.open(Source)))
