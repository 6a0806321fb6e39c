"""The steps of a conversion. Under Prefect, each is a task of its name."""

from msgspec.structs import replace

from ckptflow.base.encoding import digest_of
from ckptflow.base.runner import Tick
from ckptflow.checks import exact, loading, logits
from ckptflow.checks.crcs import check_crcs
from ckptflow.checks.exact import Comparison, reopen
from ckptflow.checks.fingerprint import digest
from ckptflow.checks.quantised import Loss, decode
from ckptflow.checks.read_back import checksum
from ckptflow.checks.source import SourceCheck, check_source
from ckptflow.families import Unsupported
from ckptflow.layouts.checkpoint import Checkpoint, Model
from ckptflow.load import load, load_with_architecture
from ckptflow.output.manifest import Logits, Verification
from ckptflow.output.plan import Plan, split_tp
from ckptflow.output.settings import Request
from ckptflow.output.slabs import Receipt, save, write_headers_and_small_files
from ckptflow.source.average import average, list_inputs
from ckptflow.source.hub import fetch
from ckptflow.source.rename import permute_heads, rename
from ckptflow.source.settings import Source
from ckptflow.storage import Destination, Place
from ckptflow.tensors.digest import Digests

__all__ = [
    "average", "check_source", "checksum", "decode", "digest", "fetch", "load", "permute_heads",
    "rename", "reopen", "save", "seal", "split_tp", "stage", "verify",
]  # fmt: skip


def stage(destination: Destination, plan: Plan) -> str:
    """Make room for every weight file, or find what an unfinished run of this plan left."""
    return destination.stage(digest_of(plan)[:24], plan.sizes, (file.name for file in plan.weights))


def seal(
    plan: Plan,
    model: Model,
    checked: SourceCheck,
    receipts: list[Receipt],
    staging: str,
    tick: Tick,
) -> None:
    """Check the source's CRCs, and write the headers, zip directories and small files."""
    check_crcs(model, [checked.crcs, *(receipt.source_crcs for receipt in receipts)], tick)
    write_headers_and_small_files(plan, receipts, Place(staging), tick)


def verify(
    request: Request,
    folder: str,
    comparison: Comparison,
    digests: Digests,
    losses: list[Loss],
    tick: Tick,
) -> Verification:
    """Give the verdict, after the load or the forward pass that was asked for."""
    verification = comparison.conclude(digests, losses)
    if request.verify == "exact":
        return verification
    output, _ = exact.read_output(Place(folder), decoded_to="float32")
    if request.verify == "load":
        return replace(verification, level="load", loaded_as=loading.check_load(output))
    if isinstance(output.description.arch, Unsupported):
        output = load_with_architecture(Source(path=folder, dequantize=bool(comparison.lossy)))
    figures = _compare_logits(request, output, comparison, tick)
    return replace(verification, level="logits", logits=figures)


def _compare_logits(
    request: Request, output: Checkpoint, comparison: Comparison, tick: Tick
) -> Logits:
    dtype, arch = request.target.dtype, output.description.arch
    *_, last_input = list_inputs(request.source, request.locator)
    source = load_with_architecture(last_input, request.locator)
    if request.source.average or request.transform:
        source = logits.with_tensors(source, comparison.source)
    encoded = {each.name: arch.cast(each.name, each.source, dtype) for each in comparison.lossy}
    unquantised = logits.with_tensors(output, encoded) if encoded else None
    return logits.check_logits(source, output, dtype, tick, unquantised)
