"""One rank of Megatron-Bridge."""

from tests.training import startup  # isort: skip

import importlib

import torch
from megatron.bridge import AutoBridge
from megatron.bridge.training.model_load_save import load_megatron_model
from megatron.core import parallel_state, tensor_parallel

_FUSIONS_OFF = {
    "apply_rope_fusion": False,
    "cross_entropy_loss_fusion": False,
    "gradient_accumulation_fusion": False,
    "moe_permute_fusion": False,
    "moe_router_fusion": False,
}
# Bridge checks modules against this class of the faked Model Optimizer.
importlib.import_module("modelopt.torch.opt.dynamic").DynamicModule = type("DynamicModule", (), {})


def import_and_save(hf, output):
    """Saves Bridge's own import of a Hugging Face model."""
    bridge = AutoBridge.from_hf_pretrained(hf)
    provider = bridge.to_megatron_provider()
    vars(provider).update(_FUSIONS_OFF, use_cpu_initialization=True)
    provider.finalize()
    chunks = provider.provide_distributed_model(wrap_with_ddp=False, mixed_precision_wrapper=None)
    bridge.save_megatron_model(chunks, output, hf)


@torch.no_grad()
def load_and_run(folder, tokens, tp):
    """Returns the logits of every row that the loaded model has, padding included."""
    parallel_state.initialize_model_parallel(tp)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    overrides = _FUSIONS_OFF | {"tensor_model_parallel_size": tp}
    (model,) = load_megatron_model(str(folder), "gpt", use_cpu_init=True, mp_overrides=overrides)
    tokens = torch.tensor(tokens)
    positions = torch.arange(tokens.shape[1]).expand_as(tokens)
    return model.eval()(tokens, positions, None, runtime_gather_output=True)


def main(number, split, jobs, scratch):
    startup.run_job(number, split, jobs, scratch, globals())
