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
_QWEN = tiktoken.SPLIT.replace(r"\p{N}{1,3}", r"\p{N}")
# How the text is split, and whether a word that is a token is taken whole: llama.cpp's ``pre``.
_PRE = {
    (("ByteLevel with its regex",), False): "gpt-2",
    (("Digits, one by one", "ByteLevel with its regex"), False): "smollm",
    ((tiktoken.SPLIT, "ByteLevel"), True): "llama-bpe",
    ((tiktoken.SPLIT, "ByteLevel"), False): "dbrx",
    ((_QWEN, "ByteLevel"), False): "qwen2",
}
_NO_NFC = (
    "llama.cpp does not compose accents as this tokenizer does (NFC). Text with combining accents "
    "gets other ids there."
)
SPACE_AGAIN = (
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
    adds_are_known: bool = False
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


class _Json(Struct):
    model: _Model
    added_tokens: list[AddedToken] = []
    normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    post_processor: Step | None = None


def _refusal(what: str, remedy: str = "") -> CkptflowError:
    return CkptflowError(
        f"target=gguf cannot hold this tokenizer: {what}. {remedy}To write the weights with no "
        f"tokenizer, set target.tokenizer_pre={NO_TOKENIZER}."
    )


def read(files: TokenizerFiles, pre: str | None) -> Vocabulary | None:
    if parsed := files.parsed(JSON, _Json):
        return _from_json(parsed, pre)
    if MODEL in files and sentencepiece.is_one(files.place(MODEL)):
        return _from_sentencepiece(sentencepiece.read(files.place(MODEL)))
    for name in filter(_OTHER_VOCABULARIES.fullmatch, files):
        raise _refusal(
            f"it has {name} and no {JSON}", "Set source.tokenizer to a folder with one. "
        )
    return None


def _from_sentencepiece(proto: Any) -> Vocabulary:
    if not sentencepiece.is_like_llamas(proto):
        raise _refusal("it is a SentencePiece model that splits text unlike Llama's")
    pieces = dict(enumerate(proto.pieces))
    return Vocabulary(
        keys={"model": "llama", "add_space_prefix": bool(proto.normalizer_spec.add_dummy_prefix)},
        tokens={id_: piece.piece for id_, piece in pieces.items()},
        types={id_: piece.type for id_, piece in pieces.items()},
        scores={id_: piece.score for id_, piece in pieces.items()},
        ids={name: getattr(proto.trainer_spec, f"{name}_id") for name in ("bos", "eos", "unk")},
    )


def _steps(step: object, depth: int = 0) -> list[Step]:
    if not isinstance(step, dict):
        return []
    inner = step.get("normalizers") or step.get("pretokenizers") or step.get("processors") or []
    if step.get("type") != "Sequence" or not isinstance(inner, list) or depth > 4:
        return [step]
    return [leaf for each in inner for leaf in _steps(each, depth + 1)]


def _from_json(parsed: _Json, pre: str | None) -> Vocabulary:
    model = parsed.model
    if model.type != "BPE" or not isinstance(model.vocab, dict):
        raise _refusal(f"it is {model.type:.40}, and not BPE")
    if model.continuing_subword_prefix or model.end_of_word_suffix:
        raise _refusal("it marks the beginnings or the ends of words")
    found = Vocabulary({}, {id_: text for text, id_ in model.vocab.items()}, adds_are_known=True)
    found.added = {token.id: token for token in parsed.added_tokens}
    if len(found.tokens) != len(model.vocab):
        raise _refusal("it has two texts under one id")
    merges = [each if isinstance(each, str) else " ".join(each) for each in model.merges]
    if any(step.get("type") == "ByteLevel" for step in _steps(parsed.pre_tokenizer)):
        found.keys = {"model": "gpt2", "pre": pre or _pre_of(parsed), "merges": merges}
        _require_no_normaliser(parsed, found, chosen=bool(pre))
    else:
        _as_sentencepiece(parsed, model.vocab, merges, found)
    _take_post_processor(parsed, found)
    return found


def _in_words(step: Step) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "ByteLevel with its regex" if step.get("use_regex", True) else "ByteLevel"
        case {"type": "Digits", "individual_digits": True}:
            return "Digits, one by one"
        case {"type": "Split", "pattern": {"Regex": str(regex)}, "behavior": behaviour}:
            if (behaviour, bool(step.get("invert"))) in (("Isolated", False), ("Removed", True)):
                return regex
    return json.dumps(step)


def _pre_of(parsed: _Json) -> str:
    rules = tuple(map(_in_words, _steps(parsed.pre_tokenizer)))
    if pre := _PRE.get((rules, parsed.model.ignore_merges)):
        return pre
    raise _refusal(
        f"no known rule of llama.cpp's splits text as it does ({'; '.join(rules):.300})",
        "If llama.cpp has one, name it with target.tokenizer_pre=NAME. ",
    )


def _require_no_normaliser(parsed: _Json, found: Vocabulary, chosen: bool) -> None:
    for step in _steps(parsed.normalizer):
        if step.get("type") != "NFC":
            raise _refusal(f"llama.cpp lacks its normaliser, {step.get('type')!s:.40}")
        found.warnings.append(_NO_NFC)
    if chosen:
        found.warnings.append("Nothing checks that target.tokenizer_pre fits this tokenizer.")


def _as_sentencepiece(
    parsed: _Json, ids: dict[str, int], merges: list[str], found: Vocabulary
) -> None:
    marks_spaces = space_first = False
    for step in _steps(parsed.normalizer) + _steps(parsed.pre_tokenizer):
        match step:
            case {"type": "Prepend", "prepend": "\u2581"}:
                space_first = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}:
                marks_spaces = True
            case {"type": "Metaspace", "replacement": "\u2581", "split": False}:
                marks_spaces = True
                if step.get("prepend_scheme") != "never":
                    space_first = True
                    found.warnings.append(SPACE_AGAIN)
            case _:
                raise _refusal(f"llama.cpp lacks its step {json.dumps(step):.200}")
    bytes_ = {id_: BYTE for text, id_ in ids.items() if _BYTE.fullmatch(text)}
    if not (marks_spaces and parsed.model.byte_fallback and len(bytes_) == 256):
        raise _refusal("it works neither on bytes, nor as Llama's SentencePiece does")
    found.keys = {"model": "llama", "add_space_prefix": space_first}
    found.types = bytes_
    if (unknown := ids.get(parsed.model.unk_token or "")) is not None:
        found.types[unknown], found.ids["unk"] = UNKNOWN, unknown
    # llama.cpp first joins the pair whose result has the highest score.
    for rank, merge in enumerate(merges):
        if (id_ := ids.get(merge.replace(" ", ""))) is not None:
            found.scores.setdefault(id_, float(-rank))


def _take_post_processor(parsed: _Json, found: Vocabulary) -> None:
    """llama.cpp can put one token before each text, and one after it."""
    ids = {text: id_ for id_, text in found.tokens.items()}
    ids |= {token.content: token.id for token in parsed.added_tokens}
    for step in _steps(parsed.post_processor):
        if step.get("type") == "ByteLevel":
            continue
        pieces = step.get("single") if step.get("type") == "TemplateProcessing" else None
        end = "bos"
        for piece in pieces if isinstance(pieces, list) else [None]:
            match piece:
                case {"Sequence": _}:
                    end = "eos"
                case {"SpecialToken": {"id": str(t)}} if t in ids and end not in found.always_added:
                    found.always_added[end] = ids[t]
                case _:
                    raise _refusal("it puts more around each text than llama.cpp can")
    found.keys |= {f"add_{end}_token": end in found.always_added for end in ("bos", "eos")}
