"""Importing this prepares a process to run Megatron on the CPU. Only the ranks import it."""

# ruff: noqa: E402

import importlib
import os
import re
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.layouts.megatron.fake_gpu import import_transformer_engine
from tests.training import kernels

# Megatron-Bridge and ms-swift import these for features that no test uses.
_UNUSED = (
    "aiohttp", "dacite", "datasets", "diffusers", "json_repair", "modelopt", "modelscope", "pandas",
    "torch.utils.tensorboard", "trl", "webdataset",
)  # fmt: skip
_VARIANTS = "megatron.core.transformer.experimental_attention_variant"

os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_DEVICE_MAX_CONNECTIONS": "1"}
torch.set_num_threads(1)
_FAKED = ("mamba_ssm", *(_UNUSED if re.search("bridge|swift", os.environ["TE_PATH"]) else ()))
import_transformer_engine(_FAKED, kernels.OPTIMIZER_KERNELS)
kernels.supply_forward_passes()

from tests.training.device import pretend_to_have_a_gpu

pretend_to_have_a_gpu()
# The router then multiplies with torch.
importlib.import_module("megatron.core.transformer.moe.moe_utils").te_general_gemm = None
# The Hadamard rotation turns an indexer's queries and keys alike, and needs a GPU.
importlib.import_module(f"{_VARIANTS}.dsa").rotate_activation = lambda x: x
if csa := sys.modules.get(f"{_VARIANTS}.csa"):
    csa.rotate_activation = lambda x: x


def run_job(number, split, jobs, scratch, functions):
    """Joins the other ranks and runs one job, since Megatron starts once in a process."""
    ((name, arguments),) = jobs
    sys.path[:0] = os.environ["TE_PATH"].split(os.pathsep)  # a forked rank has its parent's
    os.environ |= {"RANK": str(number), "LOCAL_RANK": str(number), "WORLD_SIZE": str(split.world)}
    store = (scratch / "rendezvous").as_uri()
    dist.init_process_group("gloo", store, timedelta(minutes=5), split.world, number)
    torch.save([functions[name](**arguments)], scratch / f"{number}.pt")
