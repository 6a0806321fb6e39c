"""Records which of a source's files were read, and which tensors were not."""

from ckptflow.containers.state_dict import SKIPPED_TENSORS
from ckptflow.layouts.checkpoint import Checkpoint
from ckptflow.source.computed import needs_base_weights
from ckptflow.source.locate import SourceFiles, locate
from ckptflow.source.roles import Roles, WhatWasRead, assign_roles
from ckptflow.source.settings import Source


def account_for_files(checkpoint: Checkpoint, located: SourceFiles, source: Source) -> Checkpoint:
    """Return the checkpoint with a record of which source files were read, copied or left unread.

    The verification report names the unread files and entries that hold tensors.
    """
    description = checkpoint.description
    stored = (tensor for tensors in checkpoint.stored.values() for tensor in tensors.values())
    is_bare_state_dict = (
        bool(description.unsupported_reason) and not description.attachments.hf_config
    )
    model = WhatWasRead(
        sizes=[tensor.size for tensor in (*stored, *checkpoint.other_tensors.values())],
        is_adapter=bool(description.computed.base),
        has_config=not is_bare_state_dict,
        is_supported=not description.completeness_unchecked,
    )
    roles = assign_roles(located.surroundings.listing, model)
    if source.base and model.is_adapter and needs_base_weights(located):
        roles = _with_files_of_base(roles, model, source)
    skipped_entries = [
        note.removeprefix(SKIPPED_TENSORS).rstrip(".")
        for note in description.notes
        if note.startswith(SKIPPED_TENSORS)
    ]
    return checkpoint.described_with(
        file_roles=roles.by_file,
        not_read=skipped_entries + roles.not_read,
        unaccounted=roles.unaccounted,
        warnings=description.warnings + [f"Not read: {text}." for text in roles.unaccounted],
    )


def _with_files_of_base(roles: Roles, model: WhatWasRead, source: Source) -> Roles:
    """Add the unread files of the base that an adapter is merged into."""
    base = locate(Source(path=source.base or "", ignore=source.ignore))
    of_base = assign_roles(base.surroundings.listing, model._replace(is_adapter=False))
    return Roles(
        roles.by_file,
        roles.not_read + [f"the base's {name}" for name in of_base.not_read],
        roles.unaccounted + [f"the base's {text}" for text in of_base.unaccounted],
    )
