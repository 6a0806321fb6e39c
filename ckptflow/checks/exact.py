"""``verify=exact``: the output, opened as a stranger would, is complete and equals the source."""

from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from ckptflow.base.errors import CkptflowError, VerificationError, bullets
from ckptflow.checks.fingerprint import Digests, canonical, combine
from ckptflow.layouts.checkpoint import MANIFEST, Checkpoint, Description, Model, facts_of
from ckptflow.output.manifest import REVISION, Verification, read_manifest
from ckptflow.source.load import load_output
from ckptflow.source.locate import locate_weights
from ckptflow.source.rename import rename
from ckptflow.source.settings import Source
from ckptflow.tensors.digest import SourceDigests
from ckptflow.tensors.recipes import Tensor, Zeros, cast


class Claim(NamedTuple):
    """Two recipes that must give the same bytes."""

    complaint: str
    expected: Tensor
    found: Tensor


def compared_in(claims: list[Claim]) -> list[Tensor]:
    return [tensor for claim in claims for tensor in (claim.expected, claim.found)]


def broken(claims: list[Claim], digests: Digests) -> list[str]:
    return list(
        dict.fromkeys(c.complaint for c in claims if digests[c.expected] != digests[c.found])
    )


class Comparison(NamedTuple):
    source: dict[str, Tensor]
    output: dict[str, Tensor]
    claims: list[Claim]
    known: SourceDigests  # digests of the source that were taken while saving

    def tensors(self) -> list[Tensor]:
        """Those whose digests are still needed."""
        known = dict(self.known)
        return [t for t in (*compared_in(self.claims), *self.source.values()) if t not in known]

    def conclude(self, fresh: Digests) -> Verification:
        digests = {**dict(self.known), **fresh}
        _require_none(broken(self.claims, digests))
        fingerprints = combine(self.source, digests), combine(self.output, digests)
        return Verification("exact", "verified", len(self.output), *fingerprints)


def reopen(folder: Path) -> tuple[Checkpoint, Model]:
    """Nothing of the plan is passed on: the layout and the architecture come from the files."""
    # 0.1.0 left more to ckptflow.json, such as the context length in Mistral's layout.
    earlier = (folder / MANIFEST).is_file() and read_manifest(folder).revision < REVISION
    try:
        checkpoint = load_output(locate_weights(Source(path=str(folder))), whole_sidecar=earlier)
        for name in checkpoint.description.files:
            if name.endswith(".safetensors"):
                with safe_open(name, "numpy"):  # the format's own parser accepts the header
                    pass
        return checkpoint, rename(checkpoint)
    except (CkptflowError, SafetensorError) as error:
        raise VerificationError(f"Verification failed. {error}") from None


def replica_claims(model: Model) -> list[Claim]:
    """What holds for any output of ours, whatever it was made from."""
    claims = [
        Claim(f"{r.where} differs from its replica", r.original, r.copy) for r in model.replicas
    ]
    return claims + [
        Claim(f"the padding of {name} is not zero", Zeros(rows.dtype, rows.shape), rows)
        for name, rows in model.padding.items()
    ]


def compare(
    source: Model, planned: Description, dtype: str, output: Model, known: SourceDigests
) -> Comparison:
    wanted, found = facts_of(planned.arch), facts_of(output.description.arch)
    before, after = canonical(source), canonical(output)
    problems = [
        f"{name} is {found.get(name)!r}; expected {value!r}"
        for name, value in wanted.items()
        if found.get(name) != value
    ]
    problems += [
        f"it does not state {n}" for n in output.description.unstated if n not in planned.unstated
    ]
    if output.description.layout != planned.layout:
        problems.append(f"it reads as {output.description.layout}; expected {planned.layout}")
    problems += [
        f"{name} is {'missing' if name in before else 'not in the source'}"
        for name in sorted(after.keys() ^ planned.arch.shapes().keys())
    ]
    _require_none(problems)
    claims = [
        Claim(f"{name} differs from the source", cast(before[name], dtype, name), tensor)
        for name, tensor in after.items()
    ]
    return Comparison(before, after, claims + replica_claims(output), known)


def _require_none(problems: list[str]) -> None:
    if problems:
        raise VerificationError(
            f"Verification failed: the output is not the source.{bullets(problems)}"
        )
