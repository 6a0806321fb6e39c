"""Models that an earlier release re-sharded with their own keys, as an unsupported architecture.

Their ``hf`` to ``hf`` conversions must still give those keys, although they are supported now.
"""

from ckptflow.base.errors import CkptflowError, is_retryable
from ckptflow.families import Decoder, Unsupported
from ckptflow.families.registry import find_vision_family
from ckptflow.layouts import LAYOUTS, hf
from ckptflow.layouts.checkpoint import MANIFEST, Checkpoint
from ckptflow.layouts.hf import decoder, decoder_config
from ckptflow.layouts.hf.rope import Config
from ckptflow.output.manifest import read_manifest
from ckptflow.output.settings import Request
from ckptflow.source.locate import SourceFiles
from ckptflow.source.rename import rename
from ckptflow.source.settings import Source
from ckptflow.source.sidecar import read_sidecar
from ckptflow.storage import Place, user_place

FIRST_FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")
# 0.1.0 read a model of those families as an unsupported architecture if it had any of these.
_NEWER_SETTINGS = ("out_bias", "mlp_bias", "dense_ffn_size", "num_labels", "yarn_beta_fast")


def was_unsupported_in_0_1(config: Config) -> bool:
    """Return whether ckptflow supports this config's architecture today, and 0.1.0 did not."""
    if find_vision_family(config.get("model_type")):
        return True
    try:
        if decoder.identify_family(config, {}).model_type not in FIRST_FAMILIES:
            return True
        settings = Decoder.normalize_settings(decoder_config.read(config).settings)
    except (CkptflowError, TypeError):  # loading the source reports the error
        return False
    has_window = config.get("use_sliding_window") and config.get("sliding_window", True)
    return bool(has_window) or any(map(settings.get, _NEWER_SETTINGS))


def may_keep_keys(located: SourceFiles, source: Source) -> bool:
    """Return whether an hf to hf conversion of this source may keep its tensor names unchanged.

    ckptflow 0.1.0 kept them for the architectures that it did not support, and later releases must
    give the same keys.
    """
    if source.keep_source_keys or source.treat_as or source.dequantize or "vision" in source.skip:
        return False
    if located.layout not in (hf.HuggingFace.name, hf.HuggingFaceBin.name):
        return False
    return was_unsupported_in_0_1(hf.read_config(Place(located.root)))


def would_be_renamed(checkpoint: Checkpoint) -> bool:
    """Return whether writing a checkpoint as a supported model would rename or drop any tensor."""
    description = checkpoint.description
    arch = description.arch
    entries = LAYOUTS[description.layout].entries(arch, description.options)
    written_keys = {entry.key for entry in entries if entry.name not in arch.ties()}
    has_duplicates = bool(rename(checkpoint).replicas)
    stored_keys = checkpoint.stored[""].keys()  # "" is the only rank of an unsharded checkpoint
    return has_duplicates or checkpoint.renamed or stored_keys != written_keys


def output_has_source_keys(request: Request) -> bool:
    """Return whether the output exists, and kept its source's keys as an unsupported architecture.

    The same command must then find it up to date, even if ckptflow supports the model by now.
    """
    output, source = user_place(request.output), request.source
    output.storage.forget()  # drop cached listings
    needs_family = source.settings or source.override or source.skip or source.assumed_model_type
    if (
        needs_family
        or source.from_base
        or request.computes_weights
        or not (output / MANIFEST).is_file()
    ):
        return False
    if request.overwrite:  # the output may then be of any other model
        try:
            earlier_source = read_manifest(output).source
        except CkptflowError as error:
            if is_retryable(error):
                raise
            return False
        if Place(earlier_source.path).resolve() != user_place(source.path).resolve():
            return False
    sidecar = read_sidecar(output)
    return sidecar.category == Unsupported.category and sidecar.layout == request.target.layout
