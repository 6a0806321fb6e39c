"""Merges a LoRA adapter into its base, as recipes."""

import re
from typing import Any

from ckptflow.adapters.expert_packing import is_packed_by_expert
from ckptflow.adapters.keys import BaseKeys, Tensors
from ckptflow.adapters.settings import AdapterSettings, Scales
from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError
from ckptflow.families.registry import find_family
from ckptflow.tensors.dtypes import FLOATS
from ckptflow.tensors.recipes import (
    Computed,
    Merged,
    Tensor,
    cast,
    concat,
    every,
    narrow,
    select,
    stack,
    transpose,
)

TOKENS = "token_adapter.trainable_tokens_delta"
_LINEAR, _EMBEDDING = {"lora_A", "lora_B"}, {"lora_embedding_A", "lora_embedding_B"}
_BIAS, _MAGNITUDES = "lora_B.bias", "lora_magnitude_vector"
_CONV1D_NAMES = ("c_attn", "c_proj", "c_fc", "q_attn")
# The matrices of each stacked parameter, as files with one for each expert may call them.
IN_STACK = {
    "gate_up_proj": (("gate_proj", "w1"), ("up_proj", "w3")),
    "down_proj": (("down_proj", "w2"),),
}


class Merger:
    """Replaces entries of ``tensors`` with their merged recipes."""

    def __init__(
        self,
        tensors: Tensors,
        config: dict[str, Any],
        settings: AdapterSettings,
        scales: Scales,
        dtype: str,
    ) -> None:
        self.tensors, self.keys = tensors, BaseKeys(tensors)
        self._settings, self._scales, self._dtype = settings, scales, dtype
        self._model_type = str(config.get("model_type"))

    def dtype_for(self, weight: Tensor) -> str:
        """The target's, so that a sum is rounded once. A float32 sum is cast with all the rest."""
        return weight.dtype if self._dtype == "keep" or weight.dtype == "float32" else self._dtype

    def apply(self, module: str, parts: Tensors, all_modules: set[str]) -> None:
        names = parts.keys()
        if names == {TOKENS}:
            return self._replace_rows(module, parts[TOKENS])
        has_magnitudes = {_MAGNITUDES} if self._settings.use_dora else set()
        if names - {_BIAS} not in (_LINEAR | has_magnitudes, _EMBEDDING | has_magnitudes):
            raise CkptflowError(
                f"The adapter has {', '.join(sorted(names))} for {module}, which is no whole "
                f"update with use_dora={self._settings.use_dora}."
            )
        for name, part in parts.items():
            axes = 1 if name in (_BIAS, _MAGNITUDES) else 2
            if len(part.shape) != axes or not part.size or part.dtype not in FLOATS:
                raise _misfit(
                    f"{module}.{name}", part, "a matrix of a linear layer or an embedding"
                )
        if module.removesuffix(".base_layer").endswith(".experts") and names == _LINEAR:
            return self._merge_experts(module, parts, all_modules)
        self._check_bias(module, parts)
        return self._merge(module, parts)

    def _check_bias(self, module: str, parts: Tensors) -> None:
        stated = self._settings.lora_bias
        if stated is None and not self._settings.has_every_field:
            return
        if "lora_A" in parts and bool(stated) != (_BIAS in parts):
            raise CkptflowError(
                f"The adapter has {'no' if stated else 'a'} {module}.{_BIAS}, but "
                f"{self._scales.where} has lora_bias={bool(stated)}. Restore the files that the "
                "trainer saved, or correct lora_bias."
            )

    def _key(self, *names: str) -> str:
        if (key := self.keys.find(*names)) is None or self.tensors[key].dtype not in FLOATS:
            raise CkptflowError(
                f"The adapter changes {names[0]}, which matches no floating-point tensor of the "
                "base. Check source.base."
            )
        return key

    def _sum(self, name: str, matrix: Merged) -> Tensor:
        assert matrix.left is not None
        (rows, inner), (rank, columns) = matrix.left.shape, matrix.right.shape
        if inner != rank or matrix.base.shape != (rows, columns):
            raise _misfit(
                name, matrix.base, f"the adapter's {rows} x {inner} by {rank} x {columns}"
            )
        if matrix.magnitudes and matrix.magnitudes.shape != (
            columns if matrix.of_columns else rows,
        ):
            raise _misfit(f"{name}'s {_MAGNITUDES}", matrix.magnitudes, "one value for each output")
        return cast(Computed("float32", (rows, columns), matrix), self.dtype_for(matrix.base), name)

    def _merge(self, module: str, parts: Tensors) -> None:
        key, is_embedding = self._key(f"{module}.weight"), "lora_embedding_A" in parts
        weight, stem = self.tensors[key], "lora_embedding_" if is_embedding else "lora_"
        left, right = parts[stem + "B"], parts[stem + "A"]
        as_parameter = self._targets(f"{module}.weight")
        scale = self._scales.of(f"{module}.weight" if as_parameter else module, right.shape[0])
        turned = is_embedding or self._is_inputs_by_outputs(module, weight, left, right)
        if turned:
            left, right = transpose(right), transpose(left)
        update_dtype = self.dtype_for(weight) if is_embedding or as_parameter else "float32"
        matrix = Merged(weight, left, right, scale, update_dtype, parts.get(_MAGNITUDES), turned)
        self.tensors[key] = self._sum(key, matrix)
        if _BIAS in parts:
            bias = self.tensors[key := self._key(f"{module}.bias")]
            if bias.shape != parts[_BIAS].shape or _MAGNITUDES in parts:
                raise _misfit(key, bias, f"its {_BIAS}")
            matrix = Merged(stack([bias]), None, stack([parts[_BIAS]]), scale)
            self.tensors[key] = cast(
                Computed("float32", bias.shape, matrix, axes=(1,)), self.dtype_for(bias), key
            )

    def _is_inputs_by_outputs(
        self, module: str, weight: Tensor, left: Tensor, right: Tensor
    ) -> bool:
        """peft goes by the layer's class, whatever fan_in_fan_out says."""
        if find_family(self._model_type):
            return self._model_type == "gpt2" and ".c_" in module
        is_conv1d = module.rpartition(".")[2] in _CONV1D_NAMES
        if len(set(weight.shape)) > 1:
            may_turn = is_conv1d or self._settings.fan_in_fan_out
            return may_turn and weight.shape == (right.shape[1], left.shape[0])
        # The shape of a square matrix says nothing, but that of the fused one beside it does.
        fused = self.keys.find(f"{module.rpartition('.')[0]}.c_attn.weight")
        if is_conv1d and fused and len(set(shape := self.tensors[fused].shape)) == 2:
            return shape[0] < shape[1]
        if self._settings.fan_in_fan_out and not is_conv1d:
            raise CkptflowError(
                f"{self._scales.where} has fan_in_fan_out=true and {module} is square, so only the "
                f"code of {self._model_type} says which way the update goes. If that is a Linear, "
                "set fan_in_fan_out to false. Otherwise merge it with peft."
            )
        return self._settings.fan_in_fan_out

    def _targets(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{t}") for t in self._settings.target_parameters)

    def _merge_experts(self, module: str, parts: Tensors, all_modules: set[str]) -> None:
        experts = module.removesuffix(".base_layer")
        # The keys name no parameter. Where both are adapted, the first is wrapped in the second.
        if f"{experts}.base_layer" in all_modules:
            adapted = ["down_proj" if module == experts else "gate_up_proj"]
        else:
            adapted = [name for name in IN_STACK if self._targets(f"{experts}.{name}")]
        if len(adapted) != 1:
            raise CkptflowError(
                f"target_parameters does not say what the adapter of {module} is for."
            )
        name, (left, right) = f"{experts}.{adapted[0]}", (parts["lora_B"], parts["lora_A"])
        stacked, keys = self.keys.find(name), self._one_by_one(experts, adapted[0])
        if stacked and len(self.tensors[stacked].shape) == 3:
            whole = self.tensors[stacked]
            limits.enforce(f"The number of experts in {name}", whole.shape[0], limits.REPEATS)
            weights = [select(whole, number) for number in range(whole.shape[0])]
        else:
            weights = [concat([self.tensors[key] for key in each]) for each in keys]
        if not weights or left.shape[1] != right.shape[0] or right.shape[0] % len(weights):
            raise _misfit(f"the adapter of {name}", right, f"the base's {len(weights)} experts")
        rank = right.shape[0] // len(weights)
        scale, merged = self._scales.of(name, rank), []
        turned = self._turns_experts(name, weights[0], left, bool(stacked))
        by_expert = is_packed_by_expert(self._settings, name, len(weights), rank)
        for number, weight in enumerate(weights):
            rows = narrow(right, 0, number * rank, (number + 1) * rank)
            if by_expert:
                columns = narrow(transpose(left), 0, number * rank, (number + 1) * rank)
            else:
                columns = every(transpose(left), len(weights), number)
            factors = (transpose(rows), columns) if turned else (transpose(columns), rows)
            merged.append(self._sum(name, Merged(weight, *factors, scale, self.dtype_for(weight))))
        if stacked:
            self.tensors[stacked] = stack(merged)
        for each, weight in zip(keys, merged, strict=False):
            height = weight.shape[0] // len(each)
            for place, key in enumerate(each):
                self.tensors[key] = narrow(weight, 0, place * height, (place + 1) * height)

    def _one_by_one(self, experts: str, parameter: str) -> list[list[str]]:
        """Each expert's keys. None, if the base stacks them."""
        found: list[list[str]] = []
        while self.keys.find(
            *(f"{experts}.{len(found)}.{n}.weight" for n in IN_STACK[parameter][0])
        ):
            spellings = (
                [f"{experts}.{len(found)}.{n}.weight" for n in two] for two in IN_STACK[parameter]
            )
            keys = [self._key(*names) for names in spellings]
            if len({(self.tensors[key].dtype, self.tensors[key].shape) for key in keys}) > 1:
                raise _misfit(keys[1], self.tensors[keys[1]], keys[0])
            found.append(keys)
        return found

    def _turns_experts(self, name: str, expert: Tensor, left: Tensor, stacked: bool) -> bool:
        """Whether peft took the stack for inputs by outputs. Before 0.19.1 it always did."""
        version = tuple(map(int, re.findall(r"\d{1,6}", self._settings.peft_version)[:3]))
        if version < (0, 19, 1):
            return True
        if find_family(self._model_type) or not stacked:
            return self._model_type == "gpt_oss"
        if expert.shape[0] == expert.shape[1]:
            raise CkptflowError(
                f"The experts in {name} are square, so only the code of {self._model_type} says "
                "which way the adapter's product goes. Merge it with peft."
            )
        return expert.shape[0] != left.shape[0]

    def _replace_rows(self, module: str, rows: Tensor) -> None:
        """Despite its name, the delta holds the rows themselves."""
        key, indices = self._key(f"{module}.weight"), self._settings.trainable_token_indices
        if isinstance(indices, dict):
            indices = next((v for name, v in indices.items() if module.endswith(name)), [])
        weight = self.tensors[key]
        fits = indices and rows.shape == (len(indices), *weight.shape[1:]) and rows.dtype in FLOATS
        if not fits or max(indices) >= weight.shape[0] or len(set(indices)) < len(indices):
            raise _misfit(f"{module}.{TOKENS}", rows, "trainable_token_indices and the base")
        weight, rows = (cast(each, self.dtype_for(weight), key) for each in (weight, rows))
        pieces, done = [], 0
        for index, place in sorted((index, place) for place, index in enumerate(indices)):
            pieces += [narrow(weight, 0, done, index), narrow(rows, 0, place, place + 1)]
            done = index + 1
        pieces.append(narrow(weight, 0, done, weight.shape[0]))
        self.tensors[key] = concat([piece for piece in pieces if piece.size])


def _misfit(name: str, tensor: Tensor, what: str) -> CkptflowError:
    return CkptflowError(
        f"{name} is {list(tensor.shape)} of {tensor.dtype}, which does not fit {what}. "
        "Check source.base and the adapter's config."
    )
