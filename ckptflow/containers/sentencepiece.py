"""SentencePiece's tokenizer.model, a protobuf."""

from typing import Any

from ckptflow.base import limits
from ckptflow.containers.base import damaged
from ckptflow.storage import Place
from ckptflow.storage.files import reject_placeholder

_BPE = 2


def is_sentencepiece(path: Place) -> bool:
    """Return whether this is a SentencePiece model. Llama 3's tokenizer.model is tiktoken's."""
    first_bytes = reject_placeholder(path)
    return first_bytes.startswith(b"\x0a")  # the tag of protobuf field 1


def read(path: Place) -> Any:
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from sentencepiece import sentencepiece_model_pb2

    limits.enforce(f"The size of {path}", path.size(), limits.CONFIG_BYTES)
    try:
        return sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())  # type: ignore[attr-defined]
    except DecodeError as error:
        raise damaged(path, "tokenizer", str(error)) from None


def is_like_llamas(proto: Any) -> bool:
    """Return whether the model is BPE with byte fallback and no normalisation, as Llama's is."""
    trainer, normalizer = proto.trainer_spec, proto.normalizer_spec
    keeps_text = not normalizer.precompiled_charsmap and not normalizer.remove_extra_whitespaces
    return bool(trainer.model_type == _BPE and trainer.byte_fallback and keeps_text)
