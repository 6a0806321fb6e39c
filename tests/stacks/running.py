"""What the ranks of every stack share. Only they import this, after ``tests.training.startup``."""

import argparse

import torch
import torch.distributed as dist
import transformers
from megatron.core import parallel_state, tensor_parallel

from tests.layouts.megatron import rank

# None of these describes the model.
CPU_SETTINGS = {
    "apply_rope_fusion": False,
    "bf16": False,
    "cross_entropy_loss_fusion": False,
    "gradient_accumulation_fusion": False,
    "moe_permute_fusion": False,
    "moe_router_fusion": False,
    "moe_shared_expert_overlap": False,
    "params_dtype": torch.float32,
    "pipeline_dtype": torch.float32,
    "use_cpu_initialization": True,
}
# As the verdict assumes. In bfloat16, an indexer's close choices change.
FLOAT32_INDEXER = {
    "dsa_indexer_weights_proj_output_dtype": "fp32",
    "dsa_indexer_weights_proj_use_quantization": False,
}


class MiMoConfig(transformers.Qwen2Config):
    """In the place of the publisher's, which comes with the model."""

    model_type = "mimo"


transformers.CONFIG_MAPPING.register("mimo", MiMoConfig)
# Bridge is written for Sarvam's own config classes, which have this attribute.
for sarvam in (transformers.SarvamMoEConfig, transformers.SarvamMLAConfig):
    sarvam.rope_theta = property(
        lambda self: self.rope_parameters.get("rope_theta"), lambda *_: None
    )


def start(split):
    torch.serialization.add_safe_globals([argparse.Namespace])
    parallel_state.initialize_model_parallel(
        split.tp,
        split.pp,
        expert_model_parallel_size=split.ep,
        expert_tensor_parallel_size=split.etp,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)


def sharded_state(model):
    return rank.sharded({"model": model}, "as built")


@torch.no_grad()
def forget_weights(model):
    for weight in model.parameters():
        weight.fill_(torch.nan)


def is_torch_dist(output):
    return (rank.iteration_folder(output) / "metadata.json").exists()


def require_same_keys(model, output):
    """The stacks' own loaders pass over a missing or a spare weight."""
    rank.load_torch_dist(sharded_state(model), rank.iteration_folder(output))
    forget_weights(model)


def load_rank_file(model, output, split):
    saved = torch.load(rank.rank_file(rank.iteration_folder(output), split), weights_only=True)
    model.load_state_dict(saved["model"], strict=True)


def save_rank_file(model, root, split):
    """With no record of training, as a script of the user's would."""
    folder = root / "iter_0000001"
    folder.mkdir(parents=True, exist_ok=True)
    (root / "latest_checkpointed_iteration.txt").write_text("1")
    sizes = argparse.Namespace(
        pipeline_model_parallel_size=split.pp,
        expert_model_parallel_size=split.ep,
        expert_tensor_parallel_size=split.etp or split.tp,
    )
    rank.save_rank_file({"model": model.state_dict(), "args": sizes}, folder, split)


def load_inputs_for_bridge(path):
    inputs = torch.load(path)
    inputs.pop("token_type_ids", None)
    if "pixel_values" in inputs:  # its model works the positions out
        del inputs["position_ids"]
    return inputs


@torch.no_grad()
def forward(model, inputs):
    """Passes the hidden states down the pipeline. Returns the logits on its last stage."""
    if not model.pre_process:
        dist.recv_object_list(
            hidden := [None], parallel_state.get_pipeline_model_parallel_prev_rank()
        )
        model.set_input_tensor(hidden)
    output = model.eval()(**{"attention_mask": None} | inputs, runtime_gather_output=True)
    output = output[0] if isinstance(output, tuple) else output
    if model.post_process:
        return output
    dist.send_object_list([output], parallel_state.get_pipeline_model_parallel_next_rank())
    return None
