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

TRAINABLE_TOKENS = "token_adapter.trainable_tokens_delta"
_LINEAR, _EMBEDDING = {"lora_A", "lora_B"}, {"lora_embedding_A", "lora_embedding_B"}
_BIAS, _MAGNITUDES = "lora_B.bias", "lora_magnitude_vector"
_CONV1D_NAMES = ("c_attn", "c_proj", "c_fc", "q_attn")
# The projections in each stacked parameter, with their possible names in per-expert files.
STACKED_PROJECTIONS = {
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

    def choose_dtype(self, weight: Tensor) -> str:
        """Return the dtype of a merged weight: the target's, so that the sum is rounded once.

        A float32 weight stays so here, and is cast later with all the other tensors.
        """
        return weight.dtype if self._dtype == "keep" or weight.dtype == "float32" else self._dtype

    def apply(self, module: str, parts: Tensors, all_modules: set[str]) -> None:
        """Merge one module's LoRA tensors into the base."""
        names = parts.keys()
        if names == {TRAINABLE_TOKENS}:
            return self._replace_rows(module, parts[TRAINABLE_TOKENS])
        dora_names = {_MAGNITUDES} if self._settings.use_dora else set()
        if names - {_BIAS} not in (_LINEAR | dora_names, _EMBEDDING | dora_names):
            raise CkptflowError(
                f"The adapter has {', '.join(sorted(names))} for {module}, which is no whole "
                f"update with use_dora={self._settings.use_dora}."
            )
        for name, part in parts.items():
            axes = 1 if name in (_BIAS, _MAGNITUDES) else 2
            if len(part.shape) != axes or not part.size or part.dtype not in FLOATS:
                raise _build_mismatch_error(
                    f"{module}.{name}", part, "a matrix of a linear layer or an embedding"
                )
        if module.removesuffix(".base_layer").endswith(".experts") and names == _LINEAR:
            return self._merge_experts(module, parts, all_modules)
        self._check_bias(module, parts)
        return self._merge(module, parts)

    def _check_bias(self, module: str, parts: Tensors) -> None:
        lora_bias = self._settings.lora_bias
        if lora_bias is None and not self._settings.has_every_field:
            return
        if "lora_A" in parts and bool(lora_bias) != (_BIAS in parts):
            raise CkptflowError(
                f"The adapter has {'no' if lora_bias else 'a'} {module}.{_BIAS}, but "
                f"{self._scales.where} has lora_bias={bool(lora_bias)}. Restore the files that the "
                "trainer saved, or correct lora_bias."
            )

    def _require_key(self, *names: str) -> str:
        """Return the base's key for the first of these names, which must be of a float tensor."""
        key = self.keys.find(*names)
        if key is None or self.tensors[key].dtype not in FLOATS:
            raise CkptflowError(
                f"The adapter changes {names[0]}, which matches no floating-point tensor of the "
                "base. Check source.base."
            )
        return key

    def _build_sum(self, name: str, matrix: Merged) -> Tensor:
        """Return the recipe of a weight plus its update, after checking that their shapes fit."""
        assert matrix.left is not None
        rows, inner = matrix.left.shape
        rank, columns = matrix.right.shape
        if inner != rank or matrix.base.shape != (rows, columns):
            raise _build_mismatch_error(
                name, matrix.base, f"the adapter's {rows} x {inner} by {rank} x {columns}"
            )
        outputs = columns if matrix.of_columns else rows
        if matrix.magnitudes and matrix.magnitudes.shape != (outputs,):
            raise _build_mismatch_error(
                f"{name}'s {_MAGNITUDES}", matrix.magnitudes, "one value for each output"
            )
        return cast(
            Computed("float32", (rows, columns), matrix), self.choose_dtype(matrix.base), name
        )

    def _merge(self, module: str, parts: Tensors) -> None:
        key = self._require_key(f"{module}.weight")
        weight = self.tensors[key]
        is_embedding = "lora_embedding_A" in parts
        stem = "lora_embedding_" if is_embedding else "lora_"
        left, right = parts[stem + "B"], parts[stem + "A"]
        as_parameter = self._is_target_parameter(f"{module}.weight")
        scale = self._scales.compute_scale(
            f"{module}.weight" if as_parameter else module, right.shape[0]
        )
        is_transposed = is_embedding or self._is_inputs_by_outputs(module, weight, left, right)
        if is_transposed:
            left, right = transpose(right), transpose(left)
        update_dtype = self.choose_dtype(weight) if is_embedding or as_parameter else "float32"
        matrix = Merged(
            weight, left, right, scale, update_dtype, parts.get(_MAGNITUDES), is_transposed
        )
        self.tensors[key] = self._build_sum(key, matrix)
        if _BIAS in parts:
            self._merge_bias(module, parts, scale)

    def _merge_bias(self, module: str, parts: Tensors, scale: float) -> None:
        key = self._require_key(f"{module}.bias")
        bias = self.tensors[key]
        if bias.shape != parts[_BIAS].shape or _MAGNITUDES in parts:
            raise _build_mismatch_error(key, bias, f"its {_BIAS}")
        matrix = Merged(stack([bias]), None, stack([parts[_BIAS]]), scale)
        merged = Computed("float32", bias.shape, matrix, axes=(1,))
        self.tensors[key] = cast(merged, self.choose_dtype(bias), key)

    def _is_inputs_by_outputs(
        self, module: str, weight: Tensor, left: Tensor, right: Tensor
    ) -> bool:
        """Return whether the weight is stored inputs by outputs, as in transformers' Conv1D.

        peft goes by the layer's class, whatever fan_in_fan_out says.
        """
        if find_family(self._model_type):
            return self._model_type == "gpt2" and ".c_" in module
        is_conv1d = module.rpartition(".")[2] in _CONV1D_NAMES
        if len(set(weight.shape)) > 1:
            may_be_transposed = is_conv1d or self._settings.fan_in_fan_out
            return may_be_transposed and weight.shape == (right.shape[1], left.shape[0])
        # The shape of a square matrix says nothing, but that of the fused one beside it does.
        fused = self.keys.find(f"{module.rpartition('.')[0]}.c_attn.weight")
        if is_conv1d and fused:
            shape = self.tensors[fused].shape
            if len(set(shape)) == 2:
                return shape[0] < shape[1]
        if self._settings.fan_in_fan_out and not is_conv1d:
            raise CkptflowError(
                f"{self._scales.where} has fan_in_fan_out=true and {module} is square, so only the "
                f"code of {self._model_type} says which way the update goes. If that is a Linear, "
                "set fan_in_fan_out to false. Otherwise merge it with peft."
            )
        return self._settings.fan_in_fan_out

    def _is_target_parameter(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{t}") for t in self._settings.target_parameters)

    def _merge_experts(self, module: str, parts: Tensors, all_modules: set[str]) -> None:
        experts = module.removesuffix(".base_layer")
        # The keys name no parameter. Where both are adapted, the first is wrapped in the second.
        if f"{experts}.base_layer" in all_modules:
            adapted = ["down_proj" if module == experts else "gate_up_proj"]
        else:
            adapted = [
                name
                for name in STACKED_PROJECTIONS
                if self._is_target_parameter(f"{experts}.{name}")
            ]
        if len(adapted) != 1:
            raise CkptflowError(
                f"target_parameters does not say what the adapter of {module} is for."
            )
        name = f"{experts}.{adapted[0]}"
        left, right = parts["lora_B"], parts["lora_A"]
        stacked_key = self.keys.find(name)
        keys_by_expert = self._list_expert_keys(experts, adapted[0])
        if stacked_key and len(self.tensors[stacked_key].shape) == 3:
            whole = self.tensors[stacked_key]
            limits.enforce(f"The number of experts in {name}", whole.shape[0], limits.REPEATS)
            weights = [select(whole, number) for number in range(whole.shape[0])]
        else:
            weights = [
                concat([self.tensors[key] for key in expert_keys]) for expert_keys in keys_by_expert
            ]
        if not weights or left.shape[1] != right.shape[0] or right.shape[0] % len(weights):
            raise _build_mismatch_error(
                f"the adapter of {name}", right, f"the base's {len(weights)} experts"
            )
        rank = right.shape[0] // len(weights)
        scale = self._scales.compute_scale(name, rank)
        is_transposed = self._are_experts_transposed(name, weights[0], left, bool(stacked_key))
        by_expert = is_packed_by_expert(self._settings, name, len(weights), rank)
        merged = []
        for number, weight in enumerate(weights):
            rows = narrow(right, 0, number * rank, (number + 1) * rank)
            if by_expert:
                columns = narrow(transpose(left), 0, number * rank, (number + 1) * rank)
            else:
                columns = every(transpose(left), len(weights), number)
            factors = (transpose(rows), columns) if is_transposed else (transpose(columns), rows)
            merged.append(
                self._build_sum(name, Merged(weight, *factors, scale, self.choose_dtype(weight)))
            )
        if stacked_key:
            self.tensors[stacked_key] = stack(merged)
        for expert_keys, weight in zip(keys_by_expert, merged, strict=False):
            height = weight.shape[0] // len(expert_keys)
            for position, key in enumerate(expert_keys):
                self.tensors[key] = narrow(weight, 0, position * height, (position + 1) * height)

    def _list_expert_keys(self, experts: str, parameter: str) -> list[list[str]]:
        """Return each expert's keys for the parameter, or an empty list if the base stacks them."""
        found: list[list[str]] = []
        while True:
            prefix = f"{experts}.{len(found)}"
            candidates = [
                [f"{prefix}.{name}.weight" for name in names]
                for names in STACKED_PROJECTIONS[parameter]
            ]
            if not self.keys.find(*candidates[0]):
                return found
            keys = [self._require_key(*names) for names in candidates]
            if len({(self.tensors[key].dtype, self.tensors[key].shape) for key in keys}) > 1:
                raise _build_mismatch_error(keys[1], self.tensors[keys[1]], keys[0])
            found.append(keys)

    def _are_experts_transposed(
        self, name: str, expert: Tensor, left: Tensor, stacked: bool
    ) -> bool:
        """Return whether peft took the stack as inputs by outputs. Before 0.19.1 it always did."""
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
        """Write trainable tokens into their weight. Despite its name, the delta is whole rows."""
        key = self._require_key(f"{module}.weight")
        indices = self._settings.trainable_token_indices
        if isinstance(indices, dict):
            indices = next((v for name, v in indices.items() if module.endswith(name)), [])
        weight = self.tensors[key]
        fits = indices and rows.shape == (len(indices), *weight.shape[1:]) and rows.dtype in FLOATS
        if not fits or max(indices) >= weight.shape[0] or len(set(indices)) < len(indices):
            raise _build_mismatch_error(
                f"{module}.{TRAINABLE_TOKENS}", rows, "trainable_token_indices and the base"
            )
        weight, rows = (cast(each, self.choose_dtype(weight), key) for each in (weight, rows))
        pieces, next_row = [], 0
        for index, position in sorted((index, position) for position, index in enumerate(indices)):
            pieces += [narrow(weight, 0, next_row, index), narrow(rows, 0, position, position + 1)]
            next_row = index + 1
        pieces.append(narrow(weight, 0, next_row, weight.shape[0]))
        self.tensors[key] = concat([piece for piece in pieces if piece.size])


def _build_mismatch_error(name: str, tensor: Tensor, what: str) -> CkptflowError:
    return CkptflowError(
        f"{name} is {list(tensor.shape)} of {tensor.dtype}, which does not fit {what}. "
        "Check source.base and the adapter's config."
    )
