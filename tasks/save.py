from pathlib import Path

from ckptflow.checks.crcs import check_crcs
from ckptflow.layouts.checkpoint import Model
from ckptflow.output import slabs
from ckptflow.output.plan import Plan, Slab
from ckptflow.output.slabs import Receipt
from tasks import meter
from tasks.base import Packed, pack, step


@step(cached=True)
def save(slab: Packed[Slab], staging: str) -> Packed[Receipt]:
    """Stream one slab of the source into all the files that it belongs to."""
    return pack(slabs.write_slab(slab.open(Slab), staging, meter.tick))


@step(cached=False)
def seal(
    plan: Packed[Plan], model: Packed[Model], receipts: list[Packed[Receipt]], staging: str
) -> str:
    """Check the source's CRCs, and write the headers, zip directories and small files."""
    opened = [receipt.open(Receipt) for receipt in receipts]
    check_crcs(model.open(Model), opened, meter.tick)
    slabs.seal(plan.open(Plan), opened, Path(staging))
    return staging


def still_on_disk(slab: Packed[Slab], staging: str, receipt: Packed[Receipt]) -> bool:
    """Asked of every cached receipt before it is believed."""
    return slabs.slab_holds(slab.open(Slab), staging, receipt.open(Receipt), meter.tick)
