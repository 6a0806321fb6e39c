"""``verify=load``: checks that transformers builds the output's class and finds every tensor."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

from ckptflow.base.errors import CkptflowError, VerificationError, bullets
from ckptflow.layouts import LAYOUTS, hf
from ckptflow.layouts.checkpoint import Checkpoint
from ckptflow.quantization import dequantize
from ckptflow.storage import Place

_PROGRAM = Place(__file__).parent / "load_on_meta.py"
_TIMEOUT_SECONDS = 600
# transformers' loader threads would not be on the meta device.
_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "HF_DEACTIVATE_ASYNC_LOAD": "1"}


def require_loadable(target_layout: str) -> None:
    """Refuse, before anything is written, a conversion that ``verify=load`` cannot check."""
    if LAYOUTS[target_layout].group != "hf":
        raise CkptflowError(
            f"verify=load checks a Hugging Face output, and this is target={target_layout}. "
            "Use verify=exact, which checks that such an output is complete."
        )
    if missing := [name for name in ("transformers", "torch") if not find_spec(name)]:
        raise CkptflowError(
            f"verify=load needs transformers and torch. Run: pip install {' '.join(missing)}"
        )


def check_load(output: Checkpoint) -> str:
    """Load the output's keys and shapes in transformers, in a subprocess, or raise an error.

    Return the name of the class that was built, with the transformers release.
    """
    description = output.description
    config = hf.read_config(Place(description.path))
    if not isinstance(config.get("architectures"), list) or not config["architectures"]:
        raise _cannot_check_error("the model's config.json names no class under architectures")
    layout = LAYOUTS[description.layout]
    assert isinstance(layout, hf.HuggingFace)
    saved = layout.saved_tensors(list(map(Place, description.files)), Place(description.path), [])
    is_quantised = bool(dequantize.settings_in(config, description.path))
    if is_quantised:  # transformers' quantisers need a GPU
        saved, _ = dequantize.decode(saved, config, "bfloat16", description.path)
        config = dequantize.without_quantisation(config)
    tensors = {key: (tensor.dtype, tensor.shape) for key, tensor in saved.items()}
    request = {"config": config, "tensors": tensors}
    try:
        process = subprocess.run(
            [sys.executable, "-P", str(_PROGRAM)],  # -P: import nothing from the working folder
            input=json.dumps(request),
            env=os.environ | _ENVIRONMENT,
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise _cannot_check_error(
            f"transformers did not build it in {_TIMEOUT_SECONDS} s"
        ) from None
    if process.returncode:
        last_lines = process.stderr.strip().splitlines()[-3:]
        raise VerificationError(
            "Verification failed: transformers cannot load the output."
            + bullets(line.strip()[:300] for line in last_lines)
        )
    answer = json.loads(process.stdout)
    if "refusal" in answer:
        raise _cannot_check_error(answer["refusal"])
    if answer["problems"]:
        raise VerificationError(
            f"Verification failed: the model is incomplete for {answer['loader']}."
            f"{bullets(answer['problems'])}"
        )
    return (
        f"{answer['loader']}, given the decoded weights," if is_quantised else str(answer["loader"])
    )


def _cannot_check_error(reason: str) -> CkptflowError:
    return CkptflowError(f"verify=load cannot check this model: {reason}. Use verify=exact.")
