"""``source.from_base``: puts components of the base model around a text model."""

from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError, bullets, is_retryable
from ckptflow.families import Decoder
from ckptflow.families.decoder import MTP
from ckptflow.families.vision_family import VISION, VISION_SETTINGS
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.checkpoint import Checkpoint, Description, Model
from ckptflow.source import vision
from ckptflow.source.describe import describe_source
from ckptflow.source.locate import SourceFiles, locate
from ckptflow.source.rename import permute_heads, rename
from ckptflow.source.resolve import build_architecture
from ckptflow.source.settings import SKIPPABLE_COMPONENTS, Source
from ckptflow.source.skip import DISPLAY_NAMES
from ckptflow.tensors.recipes import Shape

_SETTINGS = {VISION: VISION_SETTINGS, MTP: ("mtp_layers", "mtp_repeats_vocabulary")}


def add_components(checkpoint: Checkpoint, located: SourceFiles, source: Source) -> Checkpoint:
    """Return the checkpoint with the base's tensors and settings for the components asked for."""
    description, components = checkpoint.description, tuple(sorted(set(source.from_base)))
    _require_room(description, components)
    base = _read_base(located, source, components)
    base = permute_heads(base, LAYOUTS[description.layout].rotary_order(description.arch))
    base_settings = base.description.arch.settings
    added = {
        name: base_settings[name]
        for component in components
        for name in _SETTINGS[component]
        if name in base_settings
    }
    arch = build_architecture(Decoder, description.arch.settings | added, description.path)
    own_names = description.arch.shapes()
    shapes = {name: shape for name, shape in arch.shapes().items() if name not in own_names}
    _require_fit(shapes, base, description)
    path = source.base_hub or base.description.path
    description = replace(
        description,
        arch=arch,
        origins=description.origins | dict.fromkeys(added, "source.base"),
        files=description.files | base.description.files,
        computed=replace(description.computed, from_base=components, from_base_path=path),
        notes=description.notes + _note_of_decoding(base.description),
    )
    if VISION in components:
        description = _with_vision_config(description, base.description)
    tensors = {name: base.tensors[name] for name in shapes}
    return replace(
        checkpoint,
        description=description,
        other_tensors=checkpoint.other_tensors | tensors,
        replicas=checkpoint.replicas + [each for each in base.replicas if each.name in tensors],
    )


def _require_room(description: Description, components: tuple[str, ...]) -> None:
    """Raise an error unless the source is a decoder that lacks these components."""
    if not isinstance(description.arch, Decoder):
        reason = description.unsupported_reason or f"it is a {description.arch.TITLE}"
        raise CkptflowError(f"source.from_base cannot add to {description.path}: {reason}.")
    for name in components:
        if name in description.arch.components or (name == VISION and description.vision_problem):
            raise CkptflowError(
                f"{description.path} already has {DISPLAY_NAMES[name]}. To replace it with the "
                f"base's, also set source.skip=[{name}]."
            )


def _read_base(located: SourceFiles, source: Source, components: tuple[str, ...]) -> Model:
    """Read the base's weights, and raise an error unless it has these components."""
    folder = source.base or located.surroundings.base
    if not folder:
        raise CkptflowError(
            "source.from_base needs source.base: the model that the source was trained from."
        )
    base = Source(
        path=folder,
        skip=tuple(name for name in SKIPPABLE_COMPONENTS if name not in components),
        dequantize=source.dequantize,
        target_dtype=source.target_dtype,
        treat_as=source.treat_as,
    )
    try:
        model = rename(describe_source(locate(base), base))
    except CkptflowError as error:
        if is_retryable(error):
            raise
        raise CkptflowError(f"source.from_base needs the weights of source.base. {error}") from None
    for name in components:
        if name not in model.description.arch.components:
            reason = model.description.vision_problem or model.description.unsupported_reason
            raise CkptflowError(
                f"source.from_base names {name}, but {folder} does not have "
                f"{DISPLAY_NAMES[name]}.{f' {reason}.' if reason else ''}"
            )
    return model


def _require_fit(shapes: dict[str, Shape], base: Model, description: Description) -> None:
    """Raise an error unless the base has each tensor in the shape that the source calls for."""
    misfits = [
        f"{name} should have the shape {list(shape)}"
        for name, shape in shapes.items()
        if name not in base.tensors or base.tensors[name].shape != shape
    ]
    if misfits:
        raise CkptflowError(
            f"The components of {base.description.path} do not fit {description.path}. Check "
            f"source.base.{bullets(misfits)}"
        )


def _note_of_decoding(base: Description) -> list[str]:
    computed = base.computed
    if not computed.decoded:
        return []
    return [f"The base was decoded from {computed.quantisation} to {computed.decoded_to}."]


def _with_vision_config(description: Description, base: Description) -> Description:
    config = base.attachments.multimodal_config_text
    unknown = filter(vision.is_of_vision_encoder, base.unknown_settings)
    return replace(
        description,
        attachments=replace(description.attachments, multimodal_config_text=config),
        unknown_settings=[*description.unknown_settings, *unknown],
    )
