"""The newer families' cases, each a model's name and then words that say how to convert it."""

from typing import NamedTuple

import torch

import ckptflow
from tests import model_configs, models
from tests.layouts.megatron import judge

TOLERANCE = 1e-4
WITH_EXPERTS = [
    name
    for name, (_, settings) in model_configs.NEWER.items()
    if settings.keys() & {"n_routed_experts", "num_experts", "num_local_experts"}
]
WITH_MTP = [name for name in model_configs.NEWER if name.endswith("_mtp")]
# Megatron cannot split experts that have biases, so gpt-oss needs ETP 1.
AT_ANY_ETP = [name for name in model_configs.NEWER if name != "gpt_oss"]
# What Megatron holds as one less, which rounds.
OFFSET_NORM = "linear_attn.norm.weight"
# Hugging Face's files may stack the experts, and may repeat two matrices in the MTP layer.
STACKS = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}
REPEATED = {
    "embed_tokens.weight": "model.embed_tokens.weight",
    "shared_head.head.weight": "lm_head.weight",
}


class Case(NamedTuple):
    """ "dist" is torch_dist, "local" is those norm names, and "no_mtp" leaves that layer out."""

    text: str

    @property
    def name(self):
        return self.text.split()[0]

    def says(self, word):
        return word in self.text.split()[1:]

    @property
    def norms(self):
        return "local" if self.says("local") else "te"

    @property
    def mtp(self):
        return self.name in WITH_MTP and not self.says("no_mtp")

    def convert(self, hf, output, split, **settings):
        skip = ["vision"] * self.name.endswith("_vision") + ["mtp"] * self.says("no_mtp")
        settings |= {"norms": self.norms, "skip": skip}
        if self.says("dist"):
            return ckptflow.convert(hf, output, "megatron_dist", **settings)
        return ckptflow.convert(hf, output, "megatron", **split.settings | settings)

    def logits_job(self, hf, checkpoint):
        return judge.logits_job(hf, checkpoint, self.norms, self.mtp)


def each(names, *ways):
    return [f"{name} {way}".strip() for name in names for way in ways]


def _weights(folder):
    """Without the two choices that neither a config nor Megatron's files record."""
    tensors = models.saved_tensors(folder)
    for key in list(tensors):
        experts, _, name = key.rpartition(".experts.")
        if name in STACKS and f"{key}_bias" not in tensors:
            for number, stacked in enumerate(tensors.pop(key)):
                for part, weight in zip(
                    STACKS[name], stacked.chunk(len(STACKS[name])), strict=True
                ):
                    tensors[f"{experts}.experts.{number}.{part}.weight"] = weight
        elif ".layers." in key and (first := REPEATED.get(key.split(".", 3)[3])):
            assert torch.equal(tensors.pop(key), tensors[first])
    return tensors


def assert_same_weights(back, hf):
    found, expected = _weights(back), _weights(hf)
    for key in [key for key in expected if key.endswith(OFFSET_NORM)]:
        expected[key] = expected[key] - 1 + 1
    models.assert_same_tensors(found, expected)


def assert_same_logits(back, hf, mtp=False):
    """Equal, but for the rounding of a delta net's norm."""
    rounds = any(key.endswith(OFFSET_NORM) for key in models.saved_tensors(hf))
    found, expected = judge.reference(back, mtp), judge.reference(hf, mtp)
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-5 if rounds else 0)
