"""Chooses which files of a source's folder are copied with its weights."""

import fnmatch
import itertools
import json
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError, is_retryable
from ckptflow.containers import WEIGHT_SUFFIXES
from ckptflow.layouts.checkpoint import MANIFEST, SIDECAR, SUMS, ExtraFile
from ckptflow.storage import Place
from ckptflow.storage.files import hash_of, optional_json, read_text, reject_placeholder

GENERATION, MODULES = "generation_config.json", "modules.json"
_VOCABULARIES = (
    "tokenizer.json", "tokenizer.model*", "*.model", "*.spm", "*.tiktoken", "tekken.json",
    "vocab*.json", "vocab.txt",
)  # fmt: skip
_TOKENIZER = (
    *_VOCABULARIES, "tokenizer*.json", "merges.txt", "bpe.codes", "added_tokens.json",
    "special_tokens_map.json", "chat_template.*", "additional_chat_templates/*.jinja", GENERATION,
)  # fmt: skip
_STANDARD_FILES = (
    "*processor_config.json", "audio_tokenizer_config.json", "normalizer.json", "LICENSE*",
    "NOTICE*", "USE_POLICY*", MODULES, "sentence_bert_config.json",
    "config_sentence_transformers.json", "1_Pooling/config.json", "modeling_*.py",
    "configuration_*.py", "tokenization_*.py",
)  # fmt: skip
# Each layout reads and writes its own.
CONFIGS = (
    "config.json", "params.json", "mindformers_config.json", "open_clip_config.json",
    "*.index.json", "latest_checkpointed_iteration.txt", "checklist.chk", MANIFEST, SIDECAR,
    *SUMS.values(),
)  # fmt: skip
_WEIGHTS = (*WEIGHT_SUFFIXES, ".distcp", ".onnx", ".onnx_data", ".gguf", ".h5", ".msgpack", ".ot")
# Other copies of the model, and what a trainer leaves.
_NOT_OF_THE_MODEL = (
    "original", "onnx", "openvino", "coreml", "metal", "checkpoint-*", "checkpoint_[0-9]*",
    "checkpoints", "global_step*", "iter_[0-9]*", "release", "runs", "logs", "outputs", "wandb",
    "tensorboard", "rollout", "zero_to_fp32.py", "trainer_state.json", "args.json", "latest",
    "*.log", "*.tfevents.*", "zero_to_torch.py", "pytorch_model_fsdp*", "optimizer_[0-9]*",
    "step-[0-9]*", "epoch_*_step_*", "LATEST", "lora_adapter",
)  # fmt: skip


def _matches(name: str, patterns: Iterable[str]) -> bool:
    """Return whether a glob matches the name, with no "*" matching across a slash."""
    return any(
        fnmatch.fnmatchcase(name, pattern) and name.count("/") == pattern.count("/")
        for pattern in patterns
    )


def is_tokenizer_file(name: str) -> bool:
    return _matches(name, _TOKENIZER)


def is_usual(name: str) -> bool:
    """Return whether a file is one of the standard ones, which are copied from any folder."""
    return _matches(name, _TOKENIZER + _STANDARD_FILES)


def is_config(name: str) -> bool:
    return _matches(name, CONFIGS)


def is_weight_file(name: str) -> bool:
    return name.endswith(_WEIGHTS)


def has_tokenizer(names: Iterable[str]) -> bool:
    return any(is_tokenizer_file(name) and name != GENERATION for name in names)


def has_vocabulary(names: Iterable[str]) -> bool:
    return any(_matches(name, _VOCABULARIES) for name in names)


def select_files_to_copy(
    names: Collection[str], config: dict[str, Any], modules: list[str]
) -> list[str]:
    """Return those files in a model's own folder that the model may need.

    ``modules`` are the subfolders that sentence-transformers' modules.json lists. A model's remote
    code is copied as bytes, and never imported.
    """
    has_remote_code = bool(config.get("auto_map")) or any(
        _matches(file_name, ["modeling_*.py"]) for file_name in names
    )
    folders_with_weights = {name.partition("/")[0] for name in names if is_weight_file(name)}
    earlier_outputs = {name.partition("/")[0] for name in names if name.endswith(f"/{MANIFEST}")}

    def should_copy(name: str) -> bool:
        top, slash, _ = name.partition("/")
        is_nested = bool(slash)
        if is_usual(name) or (is_nested and top in modules):
            return True
        if _matches(top, _NOT_OF_THE_MODEL) or top in earlier_outputs:
            return False
        if is_nested:
            return has_remote_code or top not in folders_with_weights
        if name.endswith(".py"):
            return True
        return has_remote_code and not is_weight_file(name) and not is_config(name)

    return [name for name in names if _is_plain_name(name) and should_copy(name)]


def module_folders(path: Place) -> list[str]:
    """Return the subfolders that sentence-transformers' modules.json lists."""
    try:
        listed = json.loads(read_text(path)) if path.is_file() and path.size() else []
    except (ValueError, RecursionError):  # the file is still copied as it is
        return []
    modules = listed if isinstance(listed, list) else []
    return [str(each.get("path")).partition("/")[0] for each in modules if isinstance(each, dict)]


def in_model_folder(folder: Place, config: dict[str, Any]) -> dict[str, Place]:
    """Return the files to copy from a model's own folder, by their relative names."""
    modules = module_folders(folder / MODULES)
    names = [path.name for path in folder.iterdir() if path.is_file()]
    for path in folder.iterdir():
        wanted = path.name in modules or not _matches(path.name, _NOT_OF_THE_MODEL)
        if wanted and _is_plain_name(path.name) and path.is_dir():
            inside = list(itertools.islice(path.storage.walk(str(path)), limits.EXTRA_FILES + 1))
            if len(inside) <= limits.EXTRA_FILES:  # or else it is data, and no part of a model
                names += [f"{path.name}/{name}" for name in inside if (path / name).is_file()]
    return {name: folder / name for name in select_files_to_copy(names, config, modules)}


def _is_plain_name(name: str) -> bool:
    """Return whether a name is not hidden, and can be written to SHA256SUMS unescaped."""
    hidden = any(part.startswith(".") or part == "__pycache__" for part in name.split("/"))
    return name.isprintable() and "\\" not in name and not hidden


def _find_matching_files(folder: Place, patterns: Iterable[str]) -> dict[str, Place]:
    paths = (path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    names = {path.relative_to(folder).as_posix(): path for path in paths}
    return {name: path for name, path in names.items() if _is_plain_name(name)}


def usual_in(folder: Place) -> dict[str, Place]:
    """Return a folder's standard files: tokenizer, processor, licence and remote code."""
    return _find_matching_files(folder, _TOKENIZER + _STANDARD_FILES)


def tokenizer_in(path: Place) -> dict[str, Place]:
    """Return the tokenizer files of a folder, or the one file that the path names."""
    if path.is_dir():
        has_remote_code = (optional_json(path / "tokenizer_config.json") or {}).get("auto_map")
        return _find_matching_files(
            path, [*_TOKENIZER, "*.py" if has_remote_code else "tokenization_*.py"]
        )
    # Trainers take a SentencePiece model under any name, but transformers needs tokenizer.model.
    return {"tokenizer.model" if path.suffix == ".model" else path.name: path}


def not_copied(folder: Place, used: Iterable[Place]) -> list[str]:
    """Return the names of a folder's unused files. A wholly unused subfolder is named once."""
    used = set(used)
    used_folders = {parent for path in used for parent in path.parents}

    def list_unused(parent: Place) -> Iterator[str]:
        for path in sorted(parent.iterdir()):
            name = path.relative_to(folder).as_posix()
            if path in used_folders:
                yield from list_unused(path)
            elif not (path in used or path.name.startswith((".", "__py")) or is_config(name)):
                yield f"{name}/" if path.is_dir() else name

    # Escape unprintable names. The slice removes the quotes that ascii() adds.
    return [ascii(name)[1:-1] if not name.isprintable() else name for name in list_unused(folder)]


def hash_extra_file(name: str, path: Place) -> ExtraFile:
    """Return a file's path and hash, refusing a standard file that is only a placeholder."""
    if is_usual(name) and path.size():
        reject_placeholder(path)
    return ExtraFile(str(path), hash_of(path))


def placeholders_among(files: dict[str, ExtraFile]) -> list[str]:
    """Return a warning for each extra weight file that is only a placeholder.

    A component that was not downloaded need not stop the conversion of the rest.
    """
    warnings = []
    for name in filter(is_weight_file, files):
        try:
            reject_placeholder(Place(files[name].path))
        except CkptflowError as error:
            if is_retryable(error):
                raise
            warnings.append(f"Copied as it is: {error}")
    return warnings


def size(file: ExtraFile) -> int:
    """Return the file's size in the output, which is an estimate for a tiktoken vocabulary."""
    if not file.path:
        return len(file.text)
    # A tiktoken file is converted to a tokenizer.json, which is taken as five times as large.
    return Place(file.path).size() * (5 if file.from_tiktoken else 1)
