"""The folders that the stacks on Megatron leave, laid out here by hand around a torch_dist.

Megatron-LM's own are in test_megatron_lm.py.
"""

import argparse
import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml

import ckptflow
from tests import model_configs, models, support
from tests.layouts.megatron import judge
from tests.support import assert_same_model, config_of, refusal

TRACKER = "latest_checkpointed_iteration.txt"
SILU = {"_call_": False, "_target_": "torch.nn.functional.silu"}
LLAMA_LIKE = {"normalization": "RMSNorm", "gated_linear_unit": True, "add_bias_linear": False}
NEMO = "nemo.collections.llm.gpt.model"


@pytest.fixture
def hf(request, tmp_path):
    """A base model with its tokenizer: a tied Llama 3, unless the test names another."""
    models.decoder(getattr(request, "param", "llama3_tied")).save_pretrained(tmp_path / "hf")
    support.edit_json(tmp_path / "hf/config.json", eos_token_id=7)
    (tmp_path / "hf/generation_config.json").unlink()
    return models.save_tokenizer(tmp_path / "hf")


def torch_dist(hf, folder, args=None, prefix=""):
    """Saved by torch's own writer, with ``args`` if any. Returns the args of Megatron-LM."""
    ours = ckptflow.convert(hf, hf.with_name("scratch"), "megatron_dist").path / "release"
    entries = dcp.FileSystemReader(ours).read_metadata().state_dict_metadata
    tensors = {key: torch.empty(e.size) for key, e in entries.items() if hasattr(e, "size")}
    plain = {"flatten_state_dict": False, "flatten_sharded_tensors": False}
    dcp.load(tensors, checkpoint_id=ours, planner=dcp.DefaultLoadPlanner(**plain), no_dist=True)
    renamed = {prefix + key: tensor for key, tensor in tensors.items()}
    dcp.save(renamed, checkpoint_id=folder, planner=dcp.DefaultSavePlanner(**plain), no_dist=True)
    shutil.copy(ours / "metadata.json", folder)
    full = vars(support.load(ours / "common.pt")["args"]) | {"vocab_size": None}
    common = {"args": argparse.Namespace(**args(full))} if args else {}
    torch.save(common | {"iteration": 3}, folder / "common.pt")
    if folder.name.startswith("iter_"):
        (folder.parent / TRACKER).write_text("3")


def transformer_config(hf):
    return judge.describe(hf)["config"] | LLAMA_LIKE | {"window_size": None}


def gpt_fields(hf):
    model = judge.describe(hf)["model"]
    model["seq_length"] = model.pop("max_sequence_length")
    return model | {"position_embedding_type": "rope", "vocab_size": 116}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content) if path.suffix == ".json" else yaml.safe_dump(content))


def without_weights(hf, folder):
    shutil.copytree(hf, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)


def bridge(hf, run, nested=True, **changes):
    torch_dist(hf, run / "iter_0000003")
    transformer = transformer_config(hf) | {"activation_func": SILU} | changes
    if nested:
        model = {"_builder_": "megatron.training.models.gpt.GPTModelBuilder"}
        model["_target_"] = "megatron.bridge.models.gpt.model_config.BridgeGPTModelConfig"
        model["transformer"] = transformer
    else:
        model = {"_target_": "megatron.bridge.models.gpt_provider.GPTModelProvider"} | transformer
        model["hf_model_id"] = "org/name"
    write(run / "iter_0000003/run_config.yaml", {"model": gpt_fields(hf) | model, "train": {}})
    models.save_tokenizer(run / "iter_0000003/tokenizer")
    return [run, run / "iter_0000003"]


def flat_bridge(hf, run, **changes):
    return bridge(hf, run, nested=False, **changes)


def nemo(hf, run):
    torch_dist(hf, run / "weights", prefix="module.")
    config = transformer_config(hf) | gpt_fields(hf) | {"activation_func": SILU, "vocab_size": None}
    del config["rope_scaling_factor"]
    if config.pop("rope_scaling"):
        config |= {"_target_": f"{NEMO}.llama.Llama32Config1B", "scale_factor": 8.0}
        config |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "old_context_len": 8192}
    else:
        config |= {"_target_": f"{NEMO}.mistral.MistralConfig7B", "window_size": [11, 0]}
    write(run / "context/model.yaml", {"config": config})
    models.save_tokenizer(run / "context/nemo_tokenizer")
    return [run, run / "weights"]


def verl(hf, run, inner="model", weights="dist_ckpt"):
    actor = run / "global_step_3/actor"
    if weights == "dist_ckpt":
        torch_dist(hf, actor / inner / weights)
        without_weights(hf, actor / inner / "huggingface")
    else:
        shutil.copytree(hf, actor / inner / weights)
        (actor / "optimizer/dist_ckpt").mkdir(parents=True)
    write(
        actor / "transformer_config.json",
        transformer_config(hf) | {"params_dtype": "torch.float32"},
    )
    (run / TRACKER).write_text("3")
    return [run, actor.parent, actor, actor / inner / weights]


def older_verl(hf, run):
    return verl(hf, run, inner="")


def verl_with_hf_weights(hf, run):
    return verl(hf, run, weights="huggingface")


def swift_3(hf, run):
    as_swift = {
        "use_rope_scaling": False,
        "rope_scaling": model_configs.LLAMA3_ROPE,
        "model_dir": str(hf),
    }
    torch_dist(hf, run / "iter_0000003", lambda args: args | as_swift)
    write(run / "args.json", {"model_dir": str(hf)})
    return [run, run / "iter_0000003"]


def swift_4(hf, run, **changes):
    args = {"model": "org/name", "model_dir": "hf", "rope_scaling": None, "tuner_type": "full"}
    torch_dist(hf, run / "iter_0000003", lambda _: args | changes)
    write(run / "args.json", args | changes)
    return [run, run / "iter_0000003"]


def swift_with_hf_weights(hf, run):
    swift_4(hf, run)
    for path in (run / "iter_0000003").iterdir():
        if path.name != "common.pt":
            path.unlink()
    return [shutil.copytree(hf, run, dirs_exist_ok=True)]


def slime(hf, run):
    more = {"hf_checkpoint": str(hf), "sglang_attention_backend": "fa3", "router_policy": "random"}
    torch_dist(hf, run / "iter_0000003", lambda args: args | more)
    (run / "rollout").mkdir()
    return [run]


def pai(hf, run):
    more = {"patch_tokenizer_type": "LLama3Tokenizer", "extra_vocab_size": 6, "moe_topk": 1}
    torch_dist(hf, run / "iter_0000003", lambda args: args | more)
    without_weights(hf, run)
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    write(run / "model.safetensors.index.json", index)
    return [run, run / "iter_0000003"]


STACKS = [bridge, flat_bridge, nemo, verl, older_verl, verl_with_hf_weights, swift_3, swift_4]
STACKS += [swift_with_hf_weights, slime, pai]


@pytest.mark.parametrize("stack", STACKS)
def test_the_folder_that_users_point_at_is_enough(stack, hf, tmp_path):
    for number, path in enumerate(stack(hf, tmp_path / "run")):
        done = ckptflow.convert(path, tmp_path / f"out{number}")
        assert_same_model(done.path, hf)
        assert (done.path / "tokenizer.json").read_bytes() == (hf / "tokenizer.json").read_bytes()
        config = config_of(done.path)
        assert (config["eos_token_id"], config["max_position_embeddings"]) == (7, 131072)
        assert (done.manifest["assumptions"], done.manifest["warnings"]) == ([], [])


@pytest.mark.parametrize("hf", ["qwen3_moe"], indirect=True)
@pytest.mark.parametrize("stack", [bridge, verl, swift_4])
def test_experts_and_their_router(stack, hf, tmp_path):
    assert_same_model(ckptflow.convert(stack(hf, tmp_path / "run")[0], tmp_path / "out").path, hf)


@pytest.mark.parametrize("hf", ["mistral"], indirect=True)
def test_nemo_counts_a_window_as_hugging_face_does(hf, tmp_path):
    assert_same_model(ckptflow.convert(nemo(hf, tmp_path / "run")[0], tmp_path / "out").path, hf)


GEMMA = "megatron.bridge.models.gemma."


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"activation_func": {"_target_": "torch._C._nn.gelu"}}, "activation=gelu"),
        ({"gated_linear_unit": False}, "swiglu=False"),
        ({"attn_logit_softcapping": 30.0}, "attn_logit_softcapping"),
        ({"transformer_layer_spec": {"_target_": "mine.layers"}}, "mine.layers"),
        ({"_target_": f"{GEMMA}gemma2_provider.Gemma2ModelProvider"}, "Gemma2"),
        ({"_target_": f"{GEMMA}gemma3_provider.Gemma3ModelProvider"}, "not of model_type gemma3"),
    ],
)
def test_a_run_config_that_computes_otherwise_is_refused(hf, tmp_path, change, named):
    assert named in refusal(flat_bridge(hf, tmp_path / "run", **change)[0], tmp_path)


def test_any_unknown_switch_in_a_models_config_is_an_assumption(hf, tmp_path):
    done = ckptflow.convert(bridge(hf, tmp_path / "run", use_magic=True)[0], tmp_path / "out")
    assert done.manifest["assumptions"] == [
        "that use_magic=True in run_config.yaml changes nothing"
    ]


def test_two_records_that_disagree_are_refused(hf, tmp_path):
    run = bridge(hf, tmp_path / "run")[0]
    torch.save({"args": argparse.Namespace(rotary_base=7)}, run / "iter_0000003/common.pt")
    assert "rope_theta is 7, and 50000.0 in run_config.yaml" in refusal(run, tmp_path)


def test_ms_swifts_overrides_outweigh_its_model_dir(hf, tmp_path):
    changes = {"rope_scaling": json.dumps({"rope_type": "linear", "factor": 2.0})}
    changes["megatron_extra_kwargs"] = {"layernorm_epsilon": 0.01}
    out = ckptflow.convert(swift_4(hf, tmp_path / "run", **changes)[0], tmp_path / "out").path
    assert config_of(out)["rope_scaling"] == {"rope_type": "linear", "factor": 2.0}
    assert config_of(out)["rms_norm_eps"] == 0.01


def test_a_model_dir_that_is_gone_asks_for_the_base(hf, tmp_path):
    run = swift_4(hf, tmp_path / "run")[0]
    moved = hf.rename(tmp_path / "moved")
    assert "Set source.base" in refusal(run, tmp_path)
    assert_same_model(ckptflow.convert(run, tmp_path / "out", base=moved).path, moved)


def test_a_named_folder_that_holds_another_model_by_now_is_passed_over(hf, tmp_path):
    run = slime(hf, tmp_path / "run")[0]
    expected = shutil.copytree(hf, tmp_path / "expected")
    support.edit_json(hf / "config.json", hidden_size=48)
    done = ckptflow.convert(run, tmp_path / "out")
    assert_same_model(done.path, expected)
    assert "Its config was skipped" in str(done.manifest["warnings"])


def test_nemos_adapters_are_refused(hf, tmp_path):
    run = nemo(hf, tmp_path / "run")[0]
    (run / "weights/adapter_metadata.json").write_text("{}")
    assert "LoRA" in refusal(run, tmp_path)


@pytest.mark.parametrize("target", ["megatron", "megatron_dist"])
def test_an_iteration_in_place_of_a_release(hf, tmp_path, target):
    done = ckptflow.convert(hf, tmp_path / "out", target, iteration=1)
    assert int((done.path / TRACKER).read_text()) == 1
    state = support.load(next(done.path.glob("iter_0000001/**/*.pt")))
    assert (state["iteration"], (done.path / "release").exists()) == (1, False)
    assert {"--no-load-optim", "--no-load-rng"} <= set(done.manifest["launch_flags"])
    assert ckptflow.diff(done.path, hf).same


def test_the_args_that_bridge_reads_with_no_default(hf, tmp_path):
    done = ckptflow.convert(hf, tmp_path / "out", "megatron_dist", tokenizer_model="org/name")
    args = vars(support.load(done.path / "release/common.pt")["args"])
    off = """multi_latent_attention qk_l2_norm no_persist_layer_norm overlap_p2p_comm mtp_num_layers
    init_method_xavier_uniform fp16_lm_cross_entropy init_model_with_meta_device moe_grouped_gemm
    heterogeneous_layers_config_path"""
    assert not any(args[name] for name in off.split())
    assert (args["params_dtype"], args["bias_swiglu_fusion"]) == (torch.float32, True)
    assert (args["tokenizer_type"], args["tokenizer_model"]) == ("HuggingFaceTokenizer", "org/name")


@pytest.mark.parametrize("stack", [verl, swift_4])
def test_a_config_that_a_run_relies_on_and_no_family_covers_is_refused(stack, hf, tmp_path):
    run = stack(hf, tmp_path / "run")[0]
    for config in (hf / "config.json", *run.rglob("config.json")):
        support.edit_json(config, hidden_act="gelu")
    assert "hidden_act=gelu" in refusal(run, tmp_path)


def test_the_rest_of_a_verl_actor_is_named_and_an_adapter_refused(hf, tmp_path):
    run = verl_with_hf_weights(hf, tmp_path / "run")[0]
    assert "optimizer/" in ckptflow.convert(run, tmp_path / "out").manifest["left_behind"]
    (run / "global_step_3/actor/lora_adapter").mkdir()
    assert "lora_adapter holds no checkpoint" in refusal(run, tmp_path)


def test_a_named_bases_code_travels_whole_and_foreign_files_stop_nothing(hf, tmp_path):
    support.edit_json(hf / "config.json", auto_map={"AutoModel": "modeling_own.Own"})
    for name in ("modeling_own.py", "checkpoint_utils.py"):
        (hf / name).write_text("")
    run = slime(hf, tmp_path / "run")[0]
    for name, text in {
        "args.json": "[1]",
        "config.json": "{,}",
        "chat_template.jinja": "?",
    }.items():
        (run / name).write_text(text)
    files = ckptflow.convert(run, tmp_path / "out").manifest["files"]
    assert {"checkpoint_utils.py", "tokenizer.json", "chat_template.jinja"} <= files.keys()


def test_the_releases_output_of_such_a_run_is_up_to_date(hf, releases, tmp_path):
    model_settings = {"num_heads": 12, "num_kv_heads": 2, "norm_eps": 3e-4, "rope_theta": 5e4}
    model_settings |= {"vocab_size": 116, "rope_type": "llama3", "rope_factor": 8}
    call = {
        "source": bridge(hf, tmp_path / "run")[0],
        "output": tmp_path / "out",
        "model": model_settings,
    }
    releases["0.1.0"].convert(call)
    done = ckptflow.convert(**call)
    assert done.up_to_date
    assert "lacks context_length=131072" in done.manifest["warnings"][-1]
