"""Loads a model's keys and shapes in transformers, on the meta device. No weights are read.

``checks/loading.py`` runs this file as a program, with a JSON request on standard input, so that
torch's memory and transformers' settings stay out of the conversion's process.
"""

import importlib
import json
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# These keys can name kernels to fetch from the Hub, or code beside the weights.
_CODE_KEYS = ("attn_implementation", "experts_implementation", "auto_map", "custom_pipelines")


class _OnMetaDevice(TorchFunctionMode):
    """Redirects every move to the CPU, as ``device_map="meta"`` would with accelerate installed."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if args and isinstance(args[0], torch.Tensor) and args[0].is_meta:
            args = ["meta" if _is_cpu(each) else each for each in args]
            kwargs = {key: "meta" if _is_cpu(each) else each for key, each in kwargs.items()}
        return func(*args, **kwargs)


def _is_cpu(value: object) -> bool:
    return isinstance(value, str | torch.device) and str(value) == "cpu"


def _remove_code_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config without the keys, at any depth, that could make transformers load code."""
    return {
        key: _remove_code_keys(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not any(word in str(key) for word in _CODE_KEYS)
    }


def load(config: dict[str, Any], tensors: dict[str, tuple[str, list[int]]]) -> dict[str, Any]:
    """Load empty tensors of these dtypes and shapes into the class that the config names.

    Return ``{"loader": ..., "problems": [...]}`` with the missing and misshapen keys, or
    ``{"refusal": reason}`` if the class cannot be built.
    """
    transformers = importlib.import_module("transformers")
    version = f"transformers {transformers.__version__}"
    if int(transformers.__version__.partition(".")[0]) < 5:
        return {"refusal": f"it needs transformers 5 or later, and found {version}"}
    name = config["architectures"][0]
    model_class = getattr(transformers, name, None)
    if not isinstance(model_class, type) or not issubclass(
        model_class, transformers.PreTrainedModel
    ):
        return {"refusal": f"{version} has no class {name!s:.80}, and remote code is never run"}
    state_dict = {
        key: torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
        for key, (dtype, shape) in tensors.items()
    }
    loader: Any = model_class
    # transformers decodes a config's Infinity only when it reads the config from a file.
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(_remove_code_keys(config), file)
        file.flush()
        parsed_config = loader.config_class.from_json_file(file.name)
    with _OnMetaDevice():
        _, report = loader.from_pretrained(
            None,
            config=parsed_config,
            state_dict=state_dict,
            attn_implementation="eager",
            use_kernels=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    problems = [f"{key} is missing" for key in sorted(report["missing_keys"])]
    problems += [
        f"{key} has the shape {list(found)}; expected {list(expected)}"
        for key, found, expected in sorted(report["mismatched_keys"])
    ]
    return {"loader": f"{name} of {version}", "problems": problems}


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        answer = load(**json.load(sys.stdin))
    print(json.dumps(answer))
