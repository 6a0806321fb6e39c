"""Starts the real training stacks on an output, with the flags that ckptflow printed."""

import shlex
from contextlib import contextmanager

import torch

from tests import models, support, vision_models
from tests.layouts.megatron.processes import Split, with_transformer_engine

TOLERANCE = 2e-4
# The megatron-core release, and the packages beside it.
_INSTALLS = {
    "bridge": ("0.21.0", "megatron-bridge-0.8.0"),
    "swift": ("0.21.0", "ms-swift"),
    "verl": ("0.18.2", "megatron-bridge-0.5.1"),
}


@torch.no_grad()
def run_in_transformers(hf, stack=None):
    """Returns a prompt, with its positions as a data loader gives them, and its logits."""
    model, model_type = models.load_strictly(hf), support.config_of(hf)["model_type"]
    if stack == "verl" and model_type.startswith("qwen3"):  # as the verdict assumes
        for module in model.modules():
            if isinstance(module, torch.nn.GELU):
                module.approximate = "tanh"
    inputs = {"input_ids": models.LONG_TOKENS if model_type == "deepseek_v4" else models.TOKENS[:1]}
    if model_type in vision_models.MODELS:
        inputs = vision_models.prompt(model_type)
    if (stack, model_type) == ("swift", "gemma4"):  # images are then causal, as the verdict allows
        del inputs["mm_token_type_ids"]
    positions = torch.arange(inputs["input_ids"].shape[1])[None]
    if "image_grid_thw" in inputs and "mm_token_type_ids" in inputs:
        grid = {key: value for key, value in inputs.items() if key != "pixel_values"}
        positions = model.model.get_rope_index(**grid)[0]
    return inputs | {"position_ids": positions}, model(**inputs).logits


class Judge:
    def __init__(self, stack, run):
        self.stack, self._run = stack, run

    def largest_difference(self, output, hf, split=Split(), flags=None, **more):  # noqa: B008
        """Loads the output strictly, and compares its logits with transformers' for ``hf``."""
        inputs, expected = run_in_transformers(hf, self.stack)
        torch.save(inputs, inputs_file := output.parent / "inputs.pt")
        flags = shlex.split(" ".join(printed_flags(output) if flags is None else flags))
        job = {"split": split, "output": output, "flags": flags, "inputs": inputs_file}
        (logits_by_rank,) = self._run(split, [("load_and_run", job | more)])
        assert logits_by_rank
        logits = torch.stack(logits_by_rank)[..., : expected.shape[-1]]
        return (logits - expected).abs().max().item()

    def import_and_save(self, hf, saved, split=Split(), flags=()):  # noqa: B008
        """Has the stack read a Hugging Face model itself, and save a checkpoint."""
        job = {"split": split, "hf": hf, "flags": shlex.split(" ".join(flags)), "saved": saved}
        self._run(split, [("import_and_save", job)])
        return saved


def printed_flags(output):
    return support.read_manifest(output).launch_flags


@contextmanager
def start(stack):
    release, package = _INSTALLS[stack]
    with with_transformer_engine(release, f"tests.stacks.{stack}_rank", [package]) as run:
        yield Judge(stack, run)
