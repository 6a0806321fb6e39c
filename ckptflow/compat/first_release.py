"""Models that release 0.1.0 had no family for, and so re-sharded with their own keys."""

from ckptflow.base.errors import CkptflowError
from ckptflow.families import Decoder
from ckptflow.layouts.hf import decoder, decoder_config
from ckptflow.layouts.hf.rope import Config

FIRST_FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")
# It read a model of those families as an unsupported architecture if it had any of these.
_NEWER_SETTINGS = ("out_bias", "mlp_bias", "dense_ffn_size", "num_labels", "yarn_beta_fast")


def was_unsupported_in_0_1(config: Config) -> bool:
    """Return whether a model that has a family today had none in release 0.1.0."""
    try:
        if decoder.identify_family(config, {}).model_type not in FIRST_FAMILIES:
            return True
        settings = Decoder.normalize_settings(decoder_config.read(config).settings)
    except (CkptflowError, TypeError):  # loading it says what is wrong
        return False
    has_window = config.get("use_sliding_window") and config.get("sliding_window", True)
    return bool(has_window) or any(map(settings.get, _NEWER_SETTINGS))
