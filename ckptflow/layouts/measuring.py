"""Reads a model's sizes from the shapes of its stored tensors."""

import re
from collections.abc import Iterable, Mapping

from ckptflow.model.architecture import Architecture
from ckptflow.model.block import TensorSpec
from ckptflow.model.rule import Rule, Table
from ckptflow.model.settings import Settings
from ckptflow.tensors.recipes import Tensor

_COUNTS = {"layer": "num_layers", "expert": "num_experts"}  # by a key template's placeholder


def measure(
    rules: Table, architecture: type[Architecture], tensors: Mapping[str, Tensor], tp: int = 1
) -> Settings:
    """Infer settings, such as hidden_size and num_layers, from one rank's keys and shapes.

    Shapes are read from the first layer and the first expert only. Where several tensors give one
    setting, the first in ``rules`` wins.
    """
    settings: Settings = {}
    types = architecture.setting_types()
    for template, rule in rules.items():
        tensor = tensors.get(template.format(layer=0, expert=0))
        if tensor is None or not tensor.size:
            continue
        spec = _find_spec(rule, architecture)
        if spec is None:
            continue
        inferred: Settings = {}
        shape = _logical_shape(tensor, rule, tp)
        if len(rule.names) == 1 and not rule.stacked and len(shape) == len(spec.axes):
            axes = zip(spec.axes, shape, strict=True)
            inferred = {axis: length for axis, length in axes if isinstance(axis, str)}
        if types.get(spec.when) is bool:  # the tensor exists only with this flag, like qkv_bias
            inferred[spec.when] = True
        for placeholder, name in _COUNTS.items():
            is_counted = (
                name in inferred or architecture.setting_name(rule.component, name) in settings
            )
            if f"{{{placeholder}}}" in template and not is_counted:
                inferred[name] = _count(template, placeholder, tensors)
        for name, value in inferred.items():
            settings.setdefault(architecture.setting_name(rule.component, name), value)
    return settings


def _find_spec(rule: Rule, architecture: type[Architecture]) -> TensorSpec | None:
    """Return the spec of the rule's first tensor."""
    for block in architecture.block_classes(rule.component):
        if rule.block in (None, block) and rule.names[0] in block.TENSORS:
            return block.TENSORS[rule.names[0]]
    return None


def _logical_shape(tensor: Tensor, rule: Rule, tp: int) -> list[int]:
    """Return a shard's shape with the TP split, leading axes of 1 and any transpose undone."""
    shape = [
        length * tp if axis == rule.split else length for axis, length in enumerate(tensor.shape)
    ]
    shape = shape[rule.unit_axes :]
    return shape[::-1] if rule.transposed else shape


def _count(template: str, placeholder: str, keys: Iterable[str]) -> int:
    """Return how many layers, or experts of the first layer, the keys are numbered for."""
    prefix = template.partition(f"{{{placeholder}}}")[0].format(layer=0)
    numbered = re.compile(re.escape(prefix) + r"(\d{1,9})\.")
    return 1 + max(int(match[1]) for match in map(numbered.match, keys) if match)
