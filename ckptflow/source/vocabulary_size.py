"""Collects the vocabulary sizes that a source's configs and tokenizer give, to trim its padding."""

from ckptflow.families import Decoder
from ckptflow.layouts.base import PaddedVocabulary
from ckptflow.layouts.checkpoint import SIDECAR
from ckptflow.layouts.hf import CONFIG
from ckptflow.source.attachments import config_beside_tokenizer
from ckptflow.source.locate import SourceFiles
from ckptflow.source.resolve import OutsideSettings, check_types
from ckptflow.tokenizers import extra_files, vocabulary
from ckptflow.tokenizers.tokenizer import Tokenizer, Tokens
from ckptflow.tokenizers.vocabulary import Size, Vocabulary


def resolve_vocabulary(
    padded: PaddedVocabulary, outside: OutsideSettings, located: SourceFiles, tokenizer: Tokenizer
) -> Vocabulary | None:
    """Return the vocabulary without its padding, or None if nothing gives its size."""
    if "vocab_size" in outside.given:
        given = check_types(Decoder, outside.given, located.path)["vocab_size"]
        if given > padded.rows:  # it is refused later, with the other impossible sizes
            return Vocabulary(given, vocabulary.GIVEN, [], [])
    tokens, has_uncounted_tokens = Tokens(None, {}), False
    if not _is_untouched_ckptflow_padding(padded, outside, located):
        tokens = tokenizer.tokens
        has_tokenizer = extra_files.has_vocabulary(located.surroundings.extra_files)
        has_uncounted_tokens = has_tokenizer and tokens.size is None
    # A config may be from before tokens were added to a tokenizer that ckptflow cannot count.
    sizes = [
        Size(size, origin, reliable=origin == vocabulary.GIVEN or not has_uncounted_tokens)
        for origin, size in _sizes_in_configs(padded, outside, located).items()
    ]
    from_args = Size(padded.recorded_size or 0, vocabulary.ARGS, padded.is_size_reliable)
    from_tokenizer = Size(tokens.size or tokens.at_least, "the tokenizer", tokens.size is not None)
    sizes += [size for size in (from_args, from_tokenizer) if _fits(size.tokens, padded)]
    return vocabulary.find_unpadded_vocabulary(padded, sizes, located.path) if sizes else None


def _sizes_in_configs(
    padded: PaddedVocabulary, outside: OutsideSettings, located: SourceFiles
) -> dict[str, int]:
    """Return each ``vocab_size`` that fits the embedding, by where it comes from."""
    configs = {
        vocabulary.GIVEN: outside.given,
        SIDECAR: outside.recorded,
        outside.base_name: outside.base,
        f"the {CONFIG} beside the tokenizer": config_beside_tokenizer(located.surroundings),
    }
    sizes = {origin: config.get("vocab_size", 0) for origin, config in configs.items()}
    if padded.usually_unpadded and not any(sizes.values()):
        sizes["the tensors"] = padded.rows
    return {origin: int(size) for origin, size in sizes.items() if _fits(size, padded)}


def _fits(size: object, padded: PaddedVocabulary) -> bool:
    """Return whether ``size`` is a whole number from 1 to the embedding's number of rows."""
    return isinstance(size, int | float) and 0 < size <= padded.rows and size == int(size)


def _is_untouched_ckptflow_padding(
    padded: PaddedVocabulary, outside: OutsideSettings, located: SourceFiles
) -> bool:
    """Return whether ckptflow padded the embedding, and the padding rows are still untrained.

    A tokenizer from outside the source's folder may have new tokens, so then return False.
    """
    size = outside.recorded.get("vocab_size")
    if located.surroundings.tokenizer or type(size) is not int or not _fits(size, padded):
        return False
    return vocabulary.rows_in_use(padded.matrices, padded.rows, size) == size
