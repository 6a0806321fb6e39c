"""Imports Transformer Engine's real Python classes, with only their compiled half faked.

A model built from them loads and saves as it would on a GPU, but cannot run.
"""

import enum
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
import typing
import warnings
from types import ModuleType
from unittest import mock

_GPU_ONLY = ("transformer_engine_torch", "triton", "fla", "onnx", "onnxscript")
# Transformer Engine checks the members of these two as it is imported.
_ENUMS = {
    "DType": "kByte kInt32 kFloat32 kFloat16 kBFloat16 kFloat8E4M3 kFloat8E5M2 kFloat8E8M0 "
    "kFloat4E2M1 kFloat8UE5M3",
    "NVTE_Fused_Attn_Backend": "NVTE_No_Backend NVTE_F16_arbitrary_seqlen NVTE_FP8",
}


class _Anything(ModuleType):
    __version__ = "0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        made = enum.IntEnum(name, _ENUMS[name]) if name in _ENUMS else mock.MagicMock(name=name)
        setattr(self, name, made)
        return made


class _GpuPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages):
        self.packages = packages

    def find_spec(self, name, *_):
        is_faked = any(name == each or name.startswith(f"{each}.") for each in self.packages)
        # megatron-core 0.21 looks into triton.backends if there is one.
        if is_faked and name != "triton.backends":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Anything(spec.name)

    def exec_module(self, module):
        pass


def import_transformer_engine(also_faked=(), kernels=None):
    """From the folders in TE_PATH, and before anything imports Megatron.

    ``kernels`` are functions for the compiled half, by name.
    """
    os.environ |= {"TORCHDYNAMO_DISABLE": "1", "NVTE_PROJECT_BUILDING": "1"}  # opens no library
    warnings.simplefilter("ignore")
    importlib.import_module("torch._dynamo")  # which must find no triton
    sys.path[:0] = os.environ["TE_PATH"].split(os.pathsep)
    sys.meta_path.insert(0, _GpuPackages((*_GPU_ONLY, *also_faked)))
    vars(importlib.import_module("transformer_engine_torch")).update(kernels or {})
    spec = importlib.util.find_spec("transformer_engine")
    package = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    importlib.import_module("transformer_engine.common").load_framework_extension = lambda _: None
    importlib.import_module("transformer_engine.pytorch")  # the package itself would hide errors
    spec.loader.exec_module(package)
    if not hasattr(typing, "override"):  # megatron-core 0.21 is written for Python 3.12
        typing.override = lambda method: method
        warnings.warn = lambda *_, **__: None
    # A forked rank gets its parent's sys.path back, which a namespace package would follow.
    megatron = importlib.import_module("megatron")
    megatron.__path__ = list(megatron.__path__)
