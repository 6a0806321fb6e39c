"""An embedding model's pooling: sentence-transformers' modules, and GGUF's ``pooling_type``."""

from typing import Any, NamedTuple

from msgspec import Struct

from ckptflow.base.errors import CkptflowError, join_first_few
from ckptflow.containers import WEIGHT_SUFFIXES
from ckptflow.layouts.checkpoint import ExtraFile, UnknownSetting
from ckptflow.layouts.gguf.model_keys import POOLING
from ckptflow.layouts.gguf.tokenizer_files import MODULES, TokenizerFiles
from ckptflow.model.config import format_setting
from ckptflow.storage import Place

_SETTINGS = "config_sentence_transformers.json"
_USUAL_FOLDER = "1_Pooling"
_POOLING_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}  # 0 is none, and 4 is a reranker's
# Older versions of sentence-transformers have a flag for each mode.
_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_NO_POOLING_WARNING = f"The file has no {POOLING}, so llama.cpp gives a vector for each token."


class _Module(Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """Return the class name without its package, such as ``Pooling``."""
        return self.type.rpartition(".")[2]


class Pooling(NamedTuple):
    code: int | None  # for ``pooling_type``
    warnings: list[str]


def describe_pooling(extra_files: dict[str, ExtraFile]) -> Pooling:
    """Return the ``pooling_type`` for a sentence-transformers model, and any warnings.

    The warnings name the modules and settings that GGUF cannot store.
    """
    files = TokenizerFiles(extra_files)
    modules = _list_modules(files)
    warnings = []
    for module in modules:
        # llama.cpp's programs normalise an embedding unless they are told not to.
        if module.kind in ("Transformer", "Pooling", "Normalize"):
            continue
        inside = (name for name in files if name.startswith(f"{module.path}/"))
        if weights := [name for name in inside if name.endswith(WEIGHT_SUFFIXES)]:
            raise CkptflowError(
                f"target=gguf cannot store the {module.kind:.40} module of {MODULES} "
                f"({join_first_few(weights)}), so llama.cpp would give other embeddings. To write "
                f"the model without it, set source.ignore=[{module.path:.80}]."
            )
        warnings.append(f"llama.cpp does not apply the {module.kind:.40} module of {MODULES}.")
    settings = files.parse(_SETTINGS, dict[str, Any]) or {}
    if prompt := settings.get("default_prompt_name"):
        warnings.append(
            f"GGUF has no key for {format_setting('default_prompt_name', prompt)} of {_SETTINGS}. "
            "Put that prompt before each text yourself."
        )
    code, more_warnings = _read_pooling(files, modules)
    return Pooling(code, more_warnings + warnings)


def _list_modules(files: TokenizerFiles) -> list[_Module]:
    """Return sentence-transformers' modules: those of modules.json, or else a lone Pooling."""
    if MODULES in files:
        return files.parse(MODULES, list[_Module]) or []
    return [_Module("Pooling", _USUAL_FOLDER)] if f"{_USUAL_FOLDER}/config.json" in files else []


def _read_pooling(files: TokenizerFiles, modules: list[_Module]) -> Pooling:
    """Return the ``pooling_type`` of the Pooling module, or a warning if GGUF has none for it."""
    names = [f"{module.path}/config.json" for module in modules if module.kind == "Pooling"]
    if not names:
        return Pooling(None, [])
    if len(names) > 1:
        return Pooling(None, [f"{MODULES} lists several Pooling modules. {_NO_POOLING_WARNING}"])
    name = names[0]
    config = files.parse(name, dict[str, Any])
    if config is None:
        return Pooling(
            None, [f"{MODULES} needs {name:.80}, which is missing. {_NO_POOLING_WARNING}"]
        )
    flagged = [mode for mode, flag in _FLAGS.items() if config.get(flag)]
    modes = config.get("pooling_mode") or flagged or "mean"
    mode = " and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode not in _POOLING_TYPES:
        flags = f" ({join_first_few(_FLAGS[each] for each in flagged)})" if modes is flagged else ""
        return Pooling(
            None,
            [f"GGUF cannot store pooling by {mode:.80}{flags} of {name}. {_NO_POOLING_WARNING}"],
        )
    if config.get("include_prompt") is False and mode != "lasttoken":
        warning = (
            f"llama.cpp pools the prompt's tokens too, despite include_prompt=false in {name}."
        )
        return Pooling(_POOLING_TYPES[mode], [warning])
    return Pooling(_POOLING_TYPES[mode], [])


def check_stored_pooling(code: int | None, path: Place, root: Place) -> list[UnknownSetting]:
    """Compare a file's ``pooling_type`` with the sentence-transformers files in its folder.

    Those files are copied to the output. Without them the key is lost, so it is returned as an
    unknown setting.
    """
    if not code:
        return []
    paths = [root / MODULES, *root.glob("*/config.json")]
    files = TokenizerFiles(
        {p.relative_to(root).as_posix(): ExtraFile(str(p)) for p in paths if p.is_file()}
    )
    code_in_folder = _read_pooling(files, _list_modules(files)).code
    if code_in_folder is None:
        return [UnknownSetting(format_setting(POOLING, code), path.name, may_change_outputs=True)]
    if code_in_folder != code:
        raise CkptflowError(
            f"{path} has {POOLING}={code}, but the sentence-transformers files beside it mean "
            f"{POOLING}={code_in_folder}. Correct them, or move the file to a folder of its own."
        )
    return []
