from ckptflow.checks import source as engine
from ckptflow.layouts.checkpoint import Model
from ckptflow.source.settings import Source
from tasks import meter
from tasks.base import Packed, pack, step


@step(cached=False)  # checklist.chk has no stamp in the key, and replicas are quick to compare
def check_source(model: Packed[Model], source: Packed[Source]) -> Packed[dict[str, float]]:
    """Compare replicas and tied tensors, and check the source's own checksums."""
    return pack(engine.check_source(model.open(Model), source.open(Source), meter.tick))
