"""The steps of a conversion. Under Prefect, each is a task of its name."""

from msgspec.structs import replace

from ckptflow.base.encoding import digest_of
from ckptflow.base.runner import Tick
from ckptflow.checks import exact, loading, logits
from ckptflow.checks.crcs import check_crcs
from ckptflow.checks.exact import Comparison, reopen
from ckptflow.checks.fingerprint import digest
from ckptflow.checks.read_back import checksum
from ckptflow.checks.source import check_source
from ckptflow.families import Unsupported
from ckptflow.layouts.checkpoint import Model
from ckptflow.load import load, load_with_architecture
from ckptflow.output.manifest import Verification
from ckptflow.output.plan import Plan, split_tp
from ckptflow.output.settings import Request
from ckptflow.output.slabs import Receipt, save, write_headers_and_small_files
from ckptflow.source.hub import fetch
from ckptflow.source.rename import permute_heads, rename
from ckptflow.source.settings import Source
from ckptflow.storage import Destination, Place
from ckptflow.tensors.digest import Digests

__all__ = [
    "check_source", "checksum", "digest", "fetch", "load", "permute_heads", "rename", "reopen",
    "save", "seal", "split_tp", "stage", "verify",
]  # fmt: skip


def stage(destination: Destination, plan: Plan) -> str:
    """Make room for every weight file, or find what an unfinished run of this plan left."""
    return destination.stage(digest_of(plan)[:24], plan.sizes, (file.name for file in plan.weights))


def seal(plan: Plan, model: Model, receipts: list[Receipt], staging: str, tick: Tick) -> None:
    """Check the source's CRCs, and write the headers, zip directories and small files."""
    check_crcs(model, receipts, tick)
    write_headers_and_small_files(plan, receipts, Place(staging), tick)


def verify(
    request: Request, folder: str, comparison: Comparison, digests: Digests, tick: Tick
) -> Verification:
    """Give the verdict, after the load or the forward pass that was asked for."""
    verification = comparison.conclude(digests)
    if request.verify == "exact":
        return verification
    output = exact.read_output(Place(folder))[0]
    if request.verify == "load":
        return replace(verification, level="load", loaded_as=loading.check_load(output))
    if isinstance(output.description.arch, Unsupported):
        output = load_with_architecture(Source(path=folder))
    source = load_with_architecture(request.source, request.locator)
    figures = logits.check_logits(source, output, request.target.dtype, tick)
    return replace(verification, level="logits", logits=figures)
