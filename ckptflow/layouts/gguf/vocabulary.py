"""Matches a tokenizer's structure with the rules that are compiled into llama.cpp."""

import json
import re
from typing import Any

from msgspec import Struct

from ckptflow.base.errors import CkptflowError
from ckptflow.containers import sentencepiece, tiktoken
from ckptflow.containers.gguf import Value
from ckptflow.layouts.gguf.tokenizer_files import JSON, MODEL, AddedToken, TokenizerFiles

Step = dict[str, Any]  # a normaliser, a pre-tokenizer or a post-processor
NO_TOKENIZER = "none"
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # as SentencePiece's
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_OTHER_VOCABULARIES = re.compile(r"vocab\.\w+|tekken\.json|.*\.(tiktoken|spm|model)")
_QWEN_SPLIT = tiktoken.SPLIT.replace(r"\p{N}{1,3}", r"\p{N}")
# How the text is split, and whether a word that is a token is taken whole: llama.cpp's ``pre``.
_PRE_TOKENIZERS = {
    (("ByteLevel with its regex",), False): "gpt-2",
    (("Digits, one by one", "ByteLevel with its regex"), False): "smollm",
    ((tiktoken.SPLIT, "ByteLevel"), True): "llama-bpe",
    ((tiktoken.SPLIT, "ByteLevel"), False): "dbrx",
    ((_QWEN_SPLIT, "ByteLevel"), False): "qwen2",
}
_NFC_WARNING = (
    "llama.cpp does not compose accents as this tokenizer does (NFC). Text with combining accents "
    "gets other ids there."
)
EXTRA_SPACE_WARNING = (
    "llama.cpp puts a space before all text that follows a special token, and before text that "
    "begins with one. This tokenizer does not, so such text gets other ids there."
)


class Vocabulary(Struct):
    keys: dict[str, Value]
    tokens: dict[int, str]
    types: dict[int, int] = {}
    scores: dict[int, float] = {}
    added: dict[int, AddedToken] = {}
    ids: dict[str, int] = {}  # of bos, eos and unk, as the vocabulary's own file has them
    knows_always_added: bool = False  # only tokenizer.json says what is added to each text
    always_added: dict[str, int] = {}  # bos or eos, where each text gets one
    warnings: list[str] = []


class _Model(Struct):
    type: str = "BPE"
    vocab: dict[str, int] | list[Any] = {}
    merges: list[str | tuple[str, str]] = []
    unk_token: str | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


class _TokenizerJson(Struct):
    model: _Model
    added_tokens: list[AddedToken] = []
    normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    post_processor: Step | None = None


def _build_unsupported_error(what: str, remedy: str = "") -> CkptflowError:
    return CkptflowError(
        f"target=gguf cannot store this tokenizer: {what}. {remedy}To write the weights with no "
        f"tokenizer, set target.tokenizer_pre={NO_TOKENIZER}."
    )


def read_vocabulary(files: TokenizerFiles, pre: str | None) -> Vocabulary | None:
    """Read the tokenizer's vocabulary, or return None if there is none.

    ``pre`` is the user's choice of llama.cpp's pre-tokenizer.
    """
    if parsed := files.parse(JSON, _TokenizerJson):
        return _convert_tokenizer_json(parsed, pre)
    if MODEL in files and sentencepiece.is_sentencepiece(files.get_path(MODEL)):
        return _convert_sentencepiece(sentencepiece.read(files.get_path(MODEL)))
    for name in files:
        if _OTHER_VOCABULARIES.fullmatch(name):
            raise _build_unsupported_error(
                f"it has {name} and no {JSON}", "Set source.tokenizer to a folder with one. "
            )
    return None


def _convert_sentencepiece(proto: Any) -> Vocabulary:
    if not sentencepiece.is_like_llamas(proto):
        raise _build_unsupported_error(
            "it is a SentencePiece model that splits text unlike Llama's"
        )
    pieces = dict(enumerate(proto.pieces))
    return Vocabulary(
        keys={"model": "llama", "add_space_prefix": bool(proto.normalizer_spec.add_dummy_prefix)},
        tokens={id_: piece.piece for id_, piece in pieces.items()},
        types={id_: piece.type for id_, piece in pieces.items()},
        scores={id_: piece.score for id_, piece in pieces.items()},
        ids={name: getattr(proto.trainer_spec, f"{name}_id") for name in ("bos", "eos", "unk")},
    )


def _flatten_steps(step: object, depth: int = 0) -> list[Step]:
    """Return the steps of a normaliser, pre-tokenizer or post-processor, flattening Sequences."""
    if not isinstance(step, dict):
        return []
    inner = step.get("normalizers") or step.get("pretokenizers") or step.get("processors") or []
    if step.get("type") != "Sequence" or not isinstance(inner, list) or depth > 4:
        return [step]
    return [leaf for each in inner for leaf in _flatten_steps(each, depth + 1)]


def _convert_tokenizer_json(parsed: _TokenizerJson, pre: str | None) -> Vocabulary:
    """Convert a BPE tokenizer.json, byte-level or SentencePiece-like, to GGUF's vocabulary.

    ``pre`` is the user's choice of llama.cpp's pre-tokenizer, if any.
    """
    model = parsed.model
    if model.type != "BPE" or not isinstance(model.vocab, dict):
        raise _build_unsupported_error(f"it is {model.type:.40}, and not BPE")
    if model.continuing_subword_prefix or model.end_of_word_suffix:
        raise _build_unsupported_error("it marks the beginnings or the ends of words")
    tokens = {id_: text for text, id_ in model.vocab.items()}
    vocabulary = Vocabulary(keys={}, tokens=tokens, knows_always_added=True)
    vocabulary.added = {token.id: token for token in parsed.added_tokens}
    if len(vocabulary.tokens) != len(model.vocab):
        raise _build_unsupported_error("it has two texts under one id")
    merges = [each if isinstance(each, str) else " ".join(each) for each in model.merges]
    if any(step.get("type") == "ByteLevel" for step in _flatten_steps(parsed.pre_tokenizer)):
        vocabulary.keys = {
            "model": "gpt2",
            "pre": pre or _find_pre_tokenizer(parsed),
            "merges": merges,
        }
        _require_no_normaliser(parsed, vocabulary, is_pre_given=bool(pre))
    else:
        _fill_as_sentencepiece(parsed, model.vocab, merges, vocabulary)
    _read_post_processor(parsed, vocabulary)
    return vocabulary


def _describe_step(step: Step) -> str:
    """Return a pre-tokenizer step as the text that ``_PRE_TOKENIZERS`` and messages use."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "ByteLevel with its regex" if step.get("use_regex", True) else "ByteLevel"
        case {"type": "Digits", "individual_digits": True}:
            return "Digits, one by one"
        case {"type": "Split", "pattern": {"Regex": str(regex)}, "behavior": behaviour}:
            if (behaviour, bool(step.get("invert"))) in (("Isolated", False), ("Removed", True)):
                return regex
    return json.dumps(step)


def _find_pre_tokenizer(parsed: _TokenizerJson) -> str:
    """Return the name of llama.cpp's pre-tokenizer that splits text as this tokenizer does."""
    rules = tuple(map(_describe_step, _flatten_steps(parsed.pre_tokenizer)))
    if pre := _PRE_TOKENIZERS.get((rules, parsed.model.ignore_merges)):
        return pre
    raise _build_unsupported_error(
        f"no known rule of llama.cpp's splits text as it does ({'; '.join(rules):.300})",
        "If llama.cpp has one, name it with target.tokenizer_pre=NAME. ",
    )


def _require_no_normaliser(
    parsed: _TokenizerJson, vocabulary: Vocabulary, is_pre_given: bool
) -> None:
    """Refuse any normaliser but NFC. Warn of NFC, and of a pre-tokenizer that the user chose."""
    for step in _flatten_steps(parsed.normalizer):
        if step.get("type") != "NFC":
            raise _build_unsupported_error(
                f"llama.cpp lacks its normaliser, {step.get('type')!s:.40}"
            )
        vocabulary.warnings.append(_NFC_WARNING)
    if is_pre_given:
        vocabulary.warnings.append("Nothing checks that target.tokenizer_pre fits this tokenizer.")


def _fill_as_sentencepiece(
    parsed: _TokenizerJson, ids: dict[str, int], merges: list[str], vocabulary: Vocabulary
) -> None:
    """Fill in the vocabulary of a tokenizer.json that imitates Llama's SentencePiece."""
    marks_spaces = adds_space_prefix = False
    for step in _flatten_steps(parsed.normalizer) + _flatten_steps(parsed.pre_tokenizer):
        match step:
            case {"type": "Prepend", "prepend": "\u2581"}:
                adds_space_prefix = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}:
                marks_spaces = True
            case {"type": "Metaspace", "replacement": "\u2581", "split": False}:
                marks_spaces = True
                if step.get("prepend_scheme") != "never":
                    adds_space_prefix = True
                    vocabulary.warnings.append(EXTRA_SPACE_WARNING)
            case _:
                raise _build_unsupported_error(f"llama.cpp lacks its step {json.dumps(step):.200}")
    byte_types = {id_: BYTE for text, id_ in ids.items() if _BYTE.fullmatch(text)}
    if not (marks_spaces and parsed.model.byte_fallback and len(byte_types) == 256):
        raise _build_unsupported_error(
            "it works neither on bytes, nor as Llama's SentencePiece does"
        )
    vocabulary.keys = {"model": "llama", "add_space_prefix": adds_space_prefix}
    vocabulary.types = byte_types
    unknown = ids.get(parsed.model.unk_token or "")
    if unknown is not None:
        vocabulary.types[unknown] = UNKNOWN
        vocabulary.ids["unk"] = unknown
    # llama.cpp first joins the pair whose result has the highest score.
    for rank, merge in enumerate(merges):
        if (id_ := ids.get(merge.replace(" ", ""))) is not None:
            vocabulary.scores.setdefault(id_, float(-rank))


def _read_post_processor(parsed: _TokenizerJson, vocabulary: Vocabulary) -> None:
    """Record the tokens added to each text. llama.cpp can put one before it and one after."""
    ids = {text: id_ for id_, text in vocabulary.tokens.items()}
    ids |= {token.content: token.id for token in parsed.added_tokens}
    for step in _flatten_steps(parsed.post_processor):
        if step.get("type") == "ByteLevel":
            continue
        pieces = step.get("single") if step.get("type") == "TemplateProcessing" else None
        if not isinstance(pieces, list):
            pieces = [None]  # any other post-processor is refused by the last case below
        end = "bos"
        for piece in pieces:
            match piece:
                case {"Sequence": _}:  # the text itself, so later tokens are at its end
                    end = "eos"
                case {"SpecialToken": {"id": str(token)}} if (
                    token in ids and end not in vocabulary.always_added
                ):
                    vocabulary.always_added[end] = ids[token]
                case _:
                    raise _build_unsupported_error(
                        "it puts more around each text than llama.cpp can"
                    )
    vocabulary.keys |= {
        f"add_{end}_token": end in vocabulary.always_added for end in ("bos", "eos")
    }
