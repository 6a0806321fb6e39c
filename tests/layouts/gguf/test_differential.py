"""Each key and tensor of a GGUF file is changed in turn: we compute as llama.cpp does, or refuse.

The keys come from llama.cpp's library and its Python package, and none from ckptflow's lists.
"""

import itertools
import re
import shutil
from collections import Counter

import gguf
import numpy as np
import pytest
import torch

import ckptflow
from ckptflow.base.errors import CkptflowError
from ckptflow.layouts.gguf import model_keys
from tests import model_configs, models, support
from tests.layouts.gguf import judge
from tests.layouts.gguf.editing import ABSENT, OTHER_PREFIXES, read_contents

pytestmark = pytest.mark.gguf
TOKENS = torch.randint(101, (24,), generator=torch.Generator().manual_seed(0))
LAYERS = 2
SIZES = {
    "num_hidden_layers": LAYERS,
    "hidden_size": 48,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "intermediate_size": 20,
}
MODELS = {
    "llama": {},
    "mixtral": {},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {"norm_topk_prob": True},
}
SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "yarn": model_configs.YARN,
    "llama3": model_configs.LLAMA3_ROPE,
}
VALUES = {  # by llama.cpp's name for each type
    "bool": (False, True),
    "u32": (0, 1, 3),
    "f32": (0.0, 0.5, 1.0, 2.5),
    "str": ("", *(kind.value for kind in gguf.RopeScalingType)),
}
FEWER_VALUES = VALUES | {"u32": (0, 3), "f32": (2.5,), "str": ("yarn",)}
# No key has this type, so llama.cpp rejects each one that it reads, and names the right type.
WRONG_TYPE = np.float64(1)
# These keys act only together.
COMBINATIONS = (
    {"expert_group_count": 3, "expert_group_used_count": 1},
    {"expert_count": 0, "expert_used_count": 0},
    *(
        {"rope.scaling.type": kind.value, "rope.scaling.factor": factor, "rope.scale_linear": 3.0}
        for kind in gguf.RopeScalingType
        for factor in (ABSENT, 0.0, 2.0)
    ),
)


def list_constants():
    groups = (group for group in vars(gguf.Keys).values() if isinstance(group, type))
    return [str(value) for group in groups for value in vars(group).values()]


def list_all_keys():
    """Return the model keys of every architecture that llama.cpp knows."""
    library = (judge.HOME / "lib/libllama.so").read_bytes()
    compiled = {key.decode() for key in re.findall(rb"%s\.([a-z][a-z0-9_.]+)\0", library)}
    templates = (re.fullmatch(r"{arch}\.([\w.]+)", constant) for constant in list_constants())
    return sorted(compiled | {match[1] for match in templates if match})


class Comparison:
    """Runs changed copies of one tiny model in llama.cpp, and through ckptflow in transformers."""

    def __init__(self, program, folder, name, **settings):
        source = models.save(name, folder / "in", **SIZES | MODELS[name] | settings)
        self.contents = read_contents(support.convert(source, folder, "gguf") / "model.gguf")
        self.program, self.folder, self.converted = program, folder, {}
        self.unchanged = models.logits(source, TOKENS[None])[0]
        self.outcomes, self.faults = Counter(), []

    def run_llama_cpp(self, cases):
        """Return each case's file, llama.cpp's logits for each, and its errors."""
        shutil.rmtree(scratch := self.folder / "cases", ignore_errors=True)
        files = [
            self.contents.changed(case).write(scratch / str(number) / "model.gguf")
            for number, case in enumerate(cases)
        ]
        return files, *judge.run_each(self.program, files, TOKENS, scratch)

    def find_types(self, keys):
        """Return the type of each of these keys that llama.cpp reads for this architecture."""
        # Most keys are not read, and one run shows that of a whole batch.
        batches = [keys[at : at + 6] for at in range(0, len(keys), 6)]
        _, logits, _ = self.run_llama_cpp([dict.fromkeys(each, WRONG_TYPE) for each in batches])
        failed = (batch for batch, each in zip(batches, logits, strict=True) if each is None)
        keys = list(itertools.chain(*failed))
        _, logits, errors = self.run_llama_cpp([{key: WRONG_TYPE} for key in keys])
        named = re.findall(r"key (\S+) has wrong type f64 but expected type (\w+)", errors)
        types = {key.removeprefix(f"{self.contents.architecture}."): kind for key, kind in named}
        assert [key for key, each in zip(keys, logits, strict=True) if each is None] == list(types)
        return types

    def change_each(self, types, values=VALUES):
        removals = [{key: ABSENT} for key in types if key in self.contents.keys]
        return removals + [{key: value} for key, kind in types.items() for value in values[kind]]

    def convert(self, file, case):
        """Return transformers' logits for the converted file, and the verdict's assumptions."""
        checkpoint, _ = support.read(file)
        description = checkpoint.description
        # Files with the same tensors that are read as the same settings give the same output.
        tensors = sorted(name for name in case if name.endswith((".weight", ".bias", ".scale")))
        same = repr((description.arch.settings, description.attachments.hf_config, tensors))
        if same not in self.converted:
            done = ckptflow.convert(file, self.folder / f"hf-{len(self.converted)}", "hf")
            assert done.manifest["assumptions"] == description.assumptions
            self.converted[same] = models.logits(done.path, TOKENS[None])[0]
        return self.converted[same], description.assumptions

    def check(self, cases):
        files, logits, _ = self.run_llama_cpp(cases)
        for case, file, expected in zip(cases, files, logits, strict=True):
            try:
                found, assumptions = self.convert(file, case)
            except CkptflowError:
                self.outcomes["refused"] += 1
                continue
            except ArithmeticError as error:
                self.faults.append(f"{name_case(case)}: transformers cannot run it ({error})")
                continue
            self.outcomes["converted"] += 1
            if expected is None:
                # llama.cpp may need a key that the shapes give too, or reject one that we name.
                removed = all(value is ABSENT for value in case.values())
                if not (removed or assumptions):
                    self.faults.append(f"{name_case(case)}: llama.cpp cannot run it")
                    continue
                expected = self.unchanged
            if not (distance := (found - expected).abs().max().item()) < 2e-4:
                self.faults.append(f"{name_case(case)}: off by {distance:.2g}, {assumptions=}")

    def conclude(self):
        print(dict(self.outcomes), len(self.converted), "distinct models")
        assert not self.faults, "\n".join(self.faults)
        assert self.outcomes["refused"] and len(self.converted) > 1


def name_case(case):
    shown = {name: getattr(value, "shape", value) for name, value in case.items()}
    return str(dict(itertools.islice(shown.items(), 3)))


@pytest.mark.parametrize("name", MODELS)
def test_each_key(program, tmp_path, name):
    comparison = Comparison(program, tmp_path, name)
    types = comparison.find_types(list_all_keys())
    assert {"attention.causal", "rope.scale_linear", "rope.scaling.attn_factor"} <= types.keys()
    # Every key that we accept without an assumption must be among those changed one by one.
    assert model_keys.list_known_keys(comparison.contents.architecture).keys() <= types.keys()
    unread = [key for key in list_all_keys() if key not in types]
    together = [dict.fromkeys(unread, value) for value in (False, 0, 3, 2.5, [2] * LAYERS)]
    mistyped = [{key: 0 if kind != "u32" else 0.0} for key, kind in types.items()]
    # To save time, the most values go to the plainest model and the one that reads the most keys.
    if name in ("llama", "qwen3_moe"):
        cases = [*comparison.change_each(types), *COMBINATIONS]
    else:
        cases = [*comparison.change_each(types, FEWER_VALUES), *COMBINATIONS[:2]]
    comparison.check(cases + together + (mistyped if name == "qwen3_moe" else []))
    comparison.conclude()


@pytest.mark.parametrize(
    ("name", "scaling"), [("qwen2", "linear"), ("qwen3", "yarn"), ("llama", "llama3")]
)
def test_each_rope_key_of_a_scaled_model(program, tmp_path, name, scaling):
    comparison = Comparison(program, tmp_path, name, rope_scaling=SCALINGS[scaling])
    keys = [key for key in list_all_keys() if key.startswith(("rope.", "context_length"))]
    cases = comparison.change_each(comparison.find_types(keys))
    comparison.check([*cases, {"rope.scaling.attn_factor": 0.9}])
    comparison.conclude()


def test_keys_outside_the_architectures_prefix_change_no_logits(program, tmp_path):
    comparison = Comparison(program, tmp_path, "llama")
    # These say how to parse the file, and which of its keys to read.
    structural = ("general.architecture", "general.alignment", "tokenizer.ggml.model", "split.")
    keys = {key for key in list_constants() if key.startswith(OTHER_PREFIXES) and "{" not in key}
    keys = sorted(key for key in keys if not key.startswith(structural))
    types = comparison.find_types(keys)
    unread = [key for key in keys if key not in types]
    together = [dict.fromkeys(unread, value) for value in (False, True, 3, 2.5, "linear")]
    comparison.check([*comparison.change_each(types), *together])
    assert not comparison.faults and comparison.outcomes.keys() == {"converted"}


def change_tensors(contents):
    """Return cases that remove a tensor, or add one that llama.cpp may use, in every layer."""
    random = np.random.default_rng(0)
    head, hidden = contents.keys["attention.key_length"], contents.keys["embedding_length"]
    shapes = {"rope_freqs.weight": (head // 2,), "cls.output.weight": (1, hidden)}
    shapes |= {f"blk.0.attn_{name}_norm.weight": (head,) for name in "qk"}
    present = [name for name in contents.tensors if not re.match(r"blk\.[1-9]", name)]
    for name in present:
        stem, shape = name.rpartition(".")[0], contents.tensors[name].shape
        shapes |= {f"{stem}.bias": shape[:-1] or shape, f"{stem}.scale": shape[:-2] or (1,)}
    qkv = [f"blk.0.attn_{name}.bias" for name in "qkv"]
    groups = [[name] for name in shapes] + [qkv, [*qkv, "blk.0.attn_output.bias"]]
    groups.append([f"blk.0.attn_{name}_norm.weight" for name in "qk"])
    groups.append([name for name in shapes if re.search(r"ffn_(gate|up|down)\w*\.bias", name)])

    def in_each_layer(name):
        return sorted({name.replace("blk.0.", f"blk.{layer}.") for layer in range(LAYERS)})

    cases = []
    for group in groups:
        added = {each: shapes[name] for name in group for each in in_each_layer(name)}
        if added.keys() - contents.tensors.keys():
            cases.append({n: random.uniform(1, 2, s).astype("f4") for n, s in added.items()})
        else:
            cases.append(dict.fromkeys(added, ABSENT))
    cases += [dict.fromkeys(in_each_layer(name), ABSENT) for name in present]
    cases.append({"rope_freqs.weight": llama3_divisors(head, contents.keys["rope.freq_base"])})
    return cases


def llama3_divisors(head_size, theta):
    turns = 8192 * theta ** -(np.arange(0, head_size, 2) / head_size) / (2 * np.pi)
    smooth = np.clip((turns - 1) / 3, 0, 1)
    return (1 / ((1 - smooth) / 8 + smooth)).astype("f4")


@pytest.mark.parametrize("name", MODELS)
def test_each_tensor(program, tmp_path, name):
    comparison = Comparison(program, tmp_path, name)
    comparison.check([{}, *change_tensors(comparison.contents)])
    comparison.conclude()
