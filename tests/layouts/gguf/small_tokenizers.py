"""A small tokenizer of each kind, and a model with rows for it."""

import json
import shutil
from pathlib import Path

import sentencepiece
import transformers
from huggingface_hub import snapshot_download
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from ckptflow.containers.tiktoken import SPLIT
from tests import support
from tests.source.test_tokenizers import LLAMA3_FILE, TEXTS

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CORPUS = Path(json.__file__).read_text().splitlines() + TEXTS * 20
QWEN = SPLIT.replace("{1,3}", "")


def byte_level(folder, pattern, ignore_merges=False, normalizer=None, template=None):
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    if normalizer:
        tokenizer.normalizer = normalizer
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<s>", "</s>"]
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, special_tokens=special)
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.add_tokens(["<tool>"])
    if template:
        named = [("<s>", 0), ("</s>", 1)]
        tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=named)
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")
    fast.save_pretrained(folder)


def published(folder, name):
    patterns = ["tokenizer*.json", "special_tokens_map.json"]
    snapshot = Path(snapshot_download(name, allow_patterns=patterns))
    for path in (path for pattern in patterns for path in snapshot.glob(pattern)):
        shutil.copy(path, folder)


def pieces(folder, **changes):
    settings = {"model_type": "bpe", "vocab_size": 700, "byte_fallback": True, "minloglevel": 2}
    settings |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS), model_writer=file, **settings | changes
        )


def pieces_as_json(folder, older):
    """As transformers 5 saves Llama 2's, or as the published files have it."""
    pieces(folder)
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    (folder / "tokenizer.model").unlink()
    if older:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Sequence(steps), None
        tokenizer.save(str(folder / "tokenizer.json"))


KINDS = {
    "gpt-2": lambda folder: published(folder, "openai-community/gpt2"),
    "smollm": lambda folder: published(folder, SMOL),
    "llama-bpe": lambda folder: byte_level(folder, SPLIT, ignore_merges=True, template="<s> $A"),
    "dbrx": lambda folder: byte_level(folder, SPLIT, template="<s> $A </s>"),
    "qwen2": lambda folder: byte_level(folder, QWEN, normalizer=normalizers.NFC()),
    "tiktoken": lambda folder: shutil.copy(LLAMA3_FILE, folder),
    "sentencepiece": pieces,
    "sentencepiece, no prefix": lambda folder: pieces(folder, add_dummy_prefix=False),
    "sentencepiece as json": lambda folder: pieces_as_json(folder, older=True),
    "metaspace": lambda folder: pieces_as_json(folder, older=False),
}
_ROWS = {"gpt-2": 50304, "smollm": 49152, "tiktoken": 128256}


def model_with(kind, folder, make=None):
    sizes = {"num_layers": 1, "hidden_size": 12, "vocab_size": _ROWS.get(kind, 1000)}
    support.as_foreign(support.write_sample(folder, support.DECODER | sizes))
    (make or KINDS[kind])(folder)
    return folder
