"""Adapters against their configs: other trainers' markers, renamed keys, and missing tensors."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

import ckptflow
from tests import models, support
from tests.source.computed_files import ADAPTER, ADAPTER_CONFIG
from tests.support import WEIGHTS, refusal

WRAPPER, RANK, ALPHA, EXPERTS = "base_model.model.", 2, 5, 6
STACKS = ("gate_up_proj", "down_proj")
BY_EXPERT, AS_PEFT = "grouped_by_expert", "rank_major"
UNSLOTH = {"auto_mapping": {"unsloth_fixed": True}}
Q = "model.layers.1.self_attn.q_proj"


def train(model, folder, layouts=None, rank=RANK, whole=(), only="", **settings):
    """Save an adapter of q, v and the stacks in ``layouts``, and add its product to the model."""
    generator, tensors, layouts = torch.Generator().manual_seed(0), {}, layouts or {}
    for name, weight in model.state_dict().items():
        module, _, leaf = name.rpartition(".")
        if leaf in layouts or (name.endswith(("q_proj.weight", "v_proj.weight")) and only in name):
            *experts, rows, columns = weight.shape
            right = torch.randn(*experts, rank, columns, generator=generator) / 8
            left = torch.randn(*experts, rows, rank, generator=generator) / 8
            weight += ALPHA / rank * left @ right
            if experts:
                left = left.movedim(0, 1 if layouts[leaf] == BY_EXPERT else 2).flatten(1)
                module += ".base_layer" if leaf == STACKS[0] and len(layouts) == 2 else ""
            tensors[f"{module}.lora_A.weight"] = right.reshape(-1, columns)
            tensors[f"{module}.lora_B.weight"] = left.contiguous()
        elif name.endswith(whole):
            tensors[name] = weight.add_(0.1).clone()
    folder.mkdir()
    save_file({WRAPPER + key: tensor for key, tensor in tensors.items()}, folder / ADAPTER)
    config = {"peft_type": "LORA", "peft_version": "0.20.0", "r": rank, "lora_alpha": ALPHA}
    config["target_modules"] = ["q_proj", "v_proj"]
    config["target_parameters"] = [f"experts.{name}" for name in layouts]
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config | settings))
    return folder


class Run:
    def __init__(self, hf_model, folder, name="llama", **settings):
        self.base, self.model, self.folder = hf_model(name), models.decoder(name), folder
        self.adapter = train(self.model, folder / "adapter", **settings)

    def assert_converts(self):
        out = ckptflow.convert(self.adapter, self.folder / "out", base=self.base)
        found = type(self.model).from_pretrained(out.path).state_dict()
        torch.testing.assert_close(found, self.model.state_dict(), atol=1e-6, rtol=0)
        return " ".join(out.manifest["notes"])

    def refusal(self):
        return refusal(self.adapter, self.folder, base=self.base)

    def remove(self, part):
        rename(self.adapter / ADAPTER, lambda key: None if part in key else key)


@pytest.fixture
def run(hf_model, tmp_path):
    return lambda *name, **settings: Run(hf_model, tmp_path, *name, **settings)


def rename(path, find_name):
    def change(tensors):
        renamed = {find_name(key): tensor for key, tensor in tensors.items() if find_name(key)}
        assert renamed.keys() != tensors.keys()
        tensors.clear()
        tensors.update(renamed)

    support.edit_weights(path, change)


def mark(layouts):
    overall = min(layouts.values()) if len(set(layouts.values())) == 1 else "mixed"
    each = {name: {"lora_B_layout": one, "num_experts": EXPERTS} for name, one in layouts.items()}
    record = {"lora_A_layout": BY_EXPERT, "lora_B_layout": overall, "parameters": each}
    return UNSLOTH | {"lora_B_layout": overall, "unsloth_fused_expert_lora": record}


@pytest.mark.parametrize("stacks", [STACKS, STACKS[1:]])
def test_unsloth_experts_unmarked(run, stacks):
    made = run("qwen3_moe", layouts=dict.fromkeys(stacks, BY_EXPERT), **UNSLOTH)
    assert f'Add "lora_B_layout": "{BY_EXPERT}"' in made.refusal()
    support.edit_json(made.adapter / ADAPTER_CONFIG, lora_B_layout=BY_EXPERT)
    made.assert_converts()


@pytest.mark.parametrize("settings", [{}, {"rank": 1, "layouts": {"down_proj": BY_EXPERT}}])
def test_unsloth_needs_no_marker_where_the_packing_cannot_matter(run, settings):
    run("qwen3_moe", **settings, **UNSLOTH).assert_converts()


@pytest.mark.parametrize(
    "layouts",
    [
        dict.fromkeys(STACKS, BY_EXPERT),
        {"gate_up_proj": BY_EXPERT},
        {"gate_up_proj": BY_EXPERT, "down_proj": AS_PEFT},
        {"gate_up_proj": AS_PEFT, "down_proj": BY_EXPERT},
    ],
)
def test_unsloth_experts_by_expert(run, layouts):
    run("qwen3_moe", layouts=layouts, **mark(layouts)).assert_converts()


def test_unsloth_experts_as_peft(run):
    layouts = dict.fromkeys(STACKS, AS_PEFT)
    run("mixtral", layouts=layouts, **mark(layouts)).assert_converts()


@pytest.mark.parametrize(
    ("overall", "record", "named"),
    [
        ("mixed", {}, "lora_B_layout=mixed"),
        ("diagonal", {}, "lora_B_layout=diagonal"),
        (AS_PEFT, {"lora_B_layout": BY_EXPERT}, f"{BY_EXPERT} and {AS_PEFT}"),
        (AS_PEFT, {"lora_A_layout": AS_PEFT}, "lora_A_layout"),
        (AS_PEFT, {"parameters": {"down_proj": {"num_experts": 3}}}, "num_experts=3"),
    ],
)
def test_unsloth_markers_that_settle_nothing(run, overall, record, named):
    marker = {"lora_B_layout": overall, "unsloth_fused_expert_lora": record}
    assert named in run("qwen3_moe", layouts={"down_proj": AS_PEFT}, **marker).refusal()


def test_orthogonal_start(run):
    run(init_lora_weights="orthogonal").assert_converts()


def test_eva_start(run):
    run(init_lora_weights="eva", eva_config={"rho": 2.0, "whiten": False}).assert_converts()


def add_vision_model(key):
    return key.replace("vision_tower.", "vision_tower.vision_model.")


@pytest.mark.parametrize("of_transformers_4", [False, True])
def test_adapter_of_an_older_tower(run, of_transformers_4):
    made = run("gemma3_vision", whole=("post_layernorm.weight", "post_layernorm.bias"))
    support.edit_json(made.adapter / ADAPTER_CONFIG, modules_to_save=["post_layernorm"])
    rename(made.adapter / ADAPTER, add_vision_model)
    if of_transformers_4:
        rename(
            made.adapter / ADAPTER,
            lambda key: key.replace(".model.language_model.", ".language_model.model.").replace(
                ".model.vision_tower.", ".vision_tower."
            ),
        )
    made.assert_converts()
    made.remove("encoder.layers.0.self_attn.v_proj")
    assert "no tensors for vision_tower.encoder.layers.0.self_attn.v_proj" in made.refusal()


def test_base_with_an_older_tower(run, tmp_path):
    made = run("gemma3_vision")
    made.base = shutil.copytree(made.base, tmp_path / "older")
    rename(made.base / WEIGHTS, add_vision_model)
    made.assert_converts()
    assert models.saved_tensors(tmp_path / "out").keys() == models.saved_tensors(made.base).keys()


def test_one_module_under_two_names(run):
    made = run("gemma3_vision")
    support.edit_weights(
        made.adapter / ADAPTER, lambda t: t.update({add_vision_model(k): t[k] for k in t})
    )
    assert "one module of the base" in made.refusal()


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"target_modules": ["q_proj"]}, "v_proj, which peft would skip"),
        ({"target_modules": r".*\.0\..*[qv]_proj"}, "correct target_modules"),
        ({"exclude_modules": ["v_proj"]}, "correct exclude_modules"),
        ({"layers_to_transform": 0}, "correct layers_to_transform"),
        ({"layers_to_transform": [0, 1, 2, 3], "layers_pattern": "h"}, "correct layers_pattern"),
        ({"target_modules": "all-linear"}, "no tensors for model.layers.0."),
        ({"modules_to_save": ["norm"]}, "no tensors for model.norm.weight"),
        ({"trainable_token_indices": [3]}, "correct trainable_token_indices"),
        ({"task_type": "SEQ_CLS"}, "no score.weight"),
        ({"target_modules": r"(.|.|\w)*\d\d\d"}, "too long"),
        ({"exclude_modules": "(a{9999}){9999}"}, "too long"),
        ({"layers_to_transform": 0, "layers_pattern": "("}, "cannot be used"),
    ],
)
def test_a_config_that_disagrees_with_the_tensors(run, settings, named):
    assert named in run(**settings).refusal()


@pytest.mark.parametrize(
    ("name", "settings", "removed"),
    [
        ("llama", {}, Q),
        ("llama", {}, "v_proj"),
        ("llama", {"target_modules": r"model\.layers\..*[qv]_proj"}, Q),
        ("gemma3_vision", {"target_modules": r"model\.(vis|language_model\.la).*[qv]_proj"}, ".3."),
        ("llama", {"whole": ("lm_head.weight",), "modules_to_save": ["lm_head"]}, "lm_head"),
        ("qwen2", {"whole": (".bias",), "bias": "all"}, "1.self_attn.k_proj.bias"),
        ("mixtral", {"layouts": dict.fromkeys(STACKS, AS_PEFT)}, "1.mlp.experts.lora_"),
        ("qwen3_moe", {"layouts": {"down_proj": AS_PEFT}}, "experts"),
    ],
)
def test_an_adapter_without_one_of_its_modules(run, name, settings, removed):
    made = run(name, **settings)
    made.assert_converts()
    made.remove(removed)
    assert "has no tensors for" in made.refusal()


@pytest.mark.parametrize(
    ("name", "settings", "note"),
    [
        ("llama", {"modules_to_save": ["classifier", "score"]}, ""),
        ("llama", {"target_modules": ["q_proj", "v_proj", "c_attn"]}, ""),
        ("glm4_moe_mtp", {}, ""),
        ("qwen3_next_mtp", {}, ""),
        ("gemma3_vision", {"only": "language_model"}, "in the vision_tower at all"),
        ("mixtral", {"target_modules": ["q_proj", "v_proj", "w2"]}, "in the routed experts at all"),
    ],
)
def test_targets_that_trainers_leave_without_tensors(run, name, settings, note):
    notes = run(name, **settings).assert_converts()
    assert note in notes if note else "selects" not in notes


def test_a_classifier_whose_head_peft_does_not_train(tmp_path):
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 20}
    sizes |= {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "max_position_embeddings": 8}
    model = transformers.BartForSequenceClassification(transformers.BartConfig(**sizes))
    model.save_pretrained(tmp_path / "base")
    adapter = train(model, tmp_path / "adapter", task_type="SEQ_CLS")
    out = ckptflow.convert(adapter, tmp_path / "out", base=tmp_path / "base")
    found = type(model).from_pretrained(out.path).state_dict()
    torch.testing.assert_close(found, model.state_dict(), atol=1e-6, rtol=0)


def test_a_short_record_cannot_show_a_missing_module_unless_the_base_is_inside(run, tmp_path):
    made = run()
    (made.adapter / ADAPTER_CONFIG).write_text(json.dumps({"r": RANK, "lora_alpha": ALPHA}))
    assert "not checked for missing modules" in made.assert_converts()
    live = shutil.copytree(made.base, tmp_path / "live")
    shutil.copy(made.adapter / ADAPTER_CONFIG, live / "lora_train_meta.json")
    factors = {k: t for k, t in models.saved_tensors(made.adapter).items() if Q not in k}
    wrap = {
        "q_proj.weight": "q_proj.base_layer.weight",
        "v_proj.weight": "v_proj.base_layer.weight",
    }
    rename(live / WEIGHTS, lambda key: WRAPPER + key[:-13] + wrap.get(key[-13:], key[-13:]))
    support.edit_weights(live / WEIGHTS, lambda tensors: tensors.update(factors))
    assert f"lacks the trained tensors of {Q}" in refusal(live, tmp_path)
