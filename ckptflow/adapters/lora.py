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
from ckptflow.tensors.operations import cast, concat, every, narrow, select, stack, transpose
from ckptflow.tensors.recipes import Computed, Merged, Tensor

TRAINABLE_TOKENS = "token_adapter.trainable_tokens_delta"
_LINEAR, _EMBEDDING = {"lora_A", "lora_B"}, {"lora_embedding_A", "lora_embedding_B"}
_BIAS, _MAGNITUDES = "lora_B.bias", "lora_magnitude_vector"
_CONV1D_NAMES = ("c_attn", "c_proj", "c_fc", "q_attn")
# The projections in each parameter of fused experts, with their names in per-expert files.
STACKED_PROJECTIONS = {
    "gate_up_proj": (("gate_proj", "w1"), ("up_proj", "w3")),
    "down_proj": (("down_proj", "w2"),),
}


class Merger:
    """Replaces weights in ``tensors`` with recipes (lazy tensors) for weight plus LoRA update."""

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
        """Merge one module's LoRA tensors into the base.

        ``parts`` has those tensors under names such as lora_A. ``all_modules`` names every module
        that the adapter updates.
        """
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
        """Raise an error unless the module has a lora_B.bias exactly when lora_bias is set."""
        lora_bias = self._settings.lora_bias
        if lora_bias is None and not self._settings.has_every_field:
            return  # a shortened config, such as verl's, does not say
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
        """Return the lazy tensor ``base + scale * left @ right``, after checking the shapes."""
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
        """Add the LoRA update to the weight of one linear layer or embedding, and to its bias."""
        key = self._require_key(f"{module}.weight")
        weight = self.tensors[key]
        is_embedding = "lora_embedding_A" in parts
        stem = "lora_embedding_" if is_embedding else "lora_"
        left, right = parts[stem + "B"], parts[stem + "A"]
        is_target_parameter = self._is_target_parameter(f"{module}.weight")
        scale = self._scales.compute_scale(
            f"{module}.weight" if is_target_parameter else module, right.shape[0]
        )
        is_transposed = is_embedding or self._is_inputs_by_outputs(module, weight, left, right)
        if is_transposed:
            left, right = transpose(right), transpose(left)
        # The update is rounded to this dtype before it is added to the weight.
        update_dtype = (
            self.choose_dtype(weight) if is_embedding or is_target_parameter else "float32"
        )
        matrix = Merged(
            weight, left, right, scale, update_dtype, parts.get(_MAGNITUDES), is_transposed
        )
        self.tensors[key] = self._build_sum(key, matrix)
        if _BIAS in parts:
            self._merge_bias(module, parts, scale)

    def _merge_bias(self, module: str, parts: Tensors, scale: float) -> None:
        """Add ``scale * lora_B.bias`` to the module's bias."""
        key = self._require_key(f"{module}.bias")
        bias = self.tensors[key]
        if bias.shape != parts[_BIAS].shape or _MAGNITUDES in parts:
            raise _build_mismatch_error(key, bias, f"its {_BIAS}")
        # Merged takes matrices, so each bias becomes one row, and axes=(1,) drops that axis again.
        matrix = Merged(stack([bias]), None, stack([parts[_BIAS]]), scale)
        merged = Computed("float32", bias.shape, matrix, axes=(1,))
        self.tensors[key] = cast(merged, self.choose_dtype(bias), key)

    def _is_inputs_by_outputs(
        self, module: str, weight: Tensor, lora_b: Tensor, lora_a: Tensor
    ) -> bool:
        """Return whether the weight is stored inputs by outputs, as in transformers' Conv1D.

        peft goes by the layer's class, whatever fan_in_fan_out says.
        """
        if find_family(self._model_type):
            return self._model_type == "gpt2" and ".c_" in module
        is_conv1d = module.rpartition(".")[2] in _CONV1D_NAMES
        is_square = len(set(weight.shape)) <= 1
        if not is_square:
            may_be_transposed = is_conv1d or self._settings.fan_in_fan_out
            return may_be_transposed and weight.shape == (lora_a.shape[1], lora_b.shape[0])
        # A square matrix does not show its orientation, but the fused QKV weight beside it does.
        qkv_key = self.keys.find(f"{module.rpartition('.')[0]}.c_attn.weight")
        if is_conv1d and qkv_key:
            shape = self.tensors[qkv_key].shape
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
        return any(
            f".{parameter}".endswith(f".{target}") for target in self._settings.target_parameters
        )

    def _merge_experts(self, module: str, parts: Tensors, all_modules: set[str]) -> None:
        """Merge a LoRA on fused experts into the base, whose experts may be fused or separate.

        lora_A and lora_B each have the factors of all experts, side by side along the rank axis.
        ``all_modules`` names every module that the adapter updates.
        """
        experts = module.removesuffix(".base_layer")
        # The adapter's keys do not name the parameter. If both are adapted, peft nests two
        # wrappers: the inner one (.base_layer) is for gate_up_proj, and the outer for down_proj.
        if f"{experts}.base_layer" in all_modules:
            parameters = ["down_proj" if module == experts else "gate_up_proj"]
        else:
            parameters = [
                name
                for name in STACKED_PROJECTIONS
                if self._is_target_parameter(f"{experts}.{name}")
            ]
        if len(parameters) != 1:
            raise CkptflowError(
                f"target_parameters does not say what the adapter of {module} is for."
            )
        name = f"{experts}.{parameters[0]}"
        lora_b, lora_a = parts["lora_B"], parts["lora_A"]
        fused_key = self.keys.find(name)
        keys_by_expert = self._list_expert_keys(experts, parameters[0])
        if fused_key and len(self.tensors[fused_key].shape) == 3:
            fused = self.tensors[fused_key]
            limits.enforce(f"The number of experts in {name}", fused.shape[0], limits.REPEATS)
            weights = [select(fused, expert) for expert in range(fused.shape[0])]
        else:
            weights = [
                concat([self.tensors[key] for key in expert_keys]) for expert_keys in keys_by_expert
            ]
        if not weights or lora_b.shape[1] != lora_a.shape[0] or lora_a.shape[0] % len(weights):
            raise _build_mismatch_error(
                f"the adapter of {name}", lora_a, f"the base's {len(weights)} experts"
            )
        rank = lora_a.shape[0] // len(weights)
        scale = self._scales.compute_scale(name, rank)
        is_transposed = self._are_experts_transposed(name, weights[0], lora_b, bool(fused_key))
        by_expert = is_packed_by_expert(self._settings, name, len(weights), rank)
        merged = []
        for expert, weight in enumerate(weights):
            expert_a = narrow(lora_a, 0, expert * rank, (expert + 1) * rank)
            if by_expert:
                expert_b_transposed = narrow(
                    transpose(lora_b), 0, expert * rank, (expert + 1) * rank
                )
            else:
                expert_b_transposed = every(transpose(lora_b), len(weights), expert)
            if is_transposed:
                factors = (transpose(expert_a), expert_b_transposed)
            else:
                factors = (transpose(expert_b_transposed), expert_a)
            merged.append(
                self._build_sum(name, Merged(weight, *factors, scale, self.choose_dtype(weight)))
            )
        if fused_key:
            self.tensors[fused_key] = stack(merged)
        # If the base has a tensor per expert, split each merged matrix back into its projections.
        for expert_keys, weight in zip(keys_by_expert, merged, strict=False):
            height = weight.shape[0] // len(expert_keys)
            for position, key in enumerate(expert_keys):
                self.tensors[key] = narrow(weight, 0, position * height, (position + 1) * height)

    def _list_expert_keys(self, experts: str, parameter: str) -> list[list[str]]:
        """Return each expert's keys for the parameter, or [] if the base's experts are fused."""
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
        self, name: str, expert_weight: Tensor, lora_b: Tensor, base_is_fused: bool
    ) -> bool:
        """Return whether peft took each fused expert's matrix as inputs by outputs.

        Before 0.19.1 it always did.
        """
        version = tuple(map(int, re.findall(r"\d{1,6}", self._settings.peft_version)[:3]))
        if version < (0, 19, 1):
            return True
        if find_family(self._model_type) or not base_is_fused:
            return self._model_type == "gpt_oss"
        if expert_weight.shape[0] == expert_weight.shape[1]:
            raise CkptflowError(
                f"The experts in {name} are square, so only the code of {self._model_type} says "
                "which way the adapter's product goes. Merge it with peft."
            )
        return expert_weight.shape[0] != lora_b.shape[0]

    def _replace_rows(self, module: str, rows: Tensor) -> None:
        """Replace the weight's rows at trainable_token_indices with the trained ``rows``.

        peft calls that tensor a delta, but it has the rows' full values.
        """
        key = self._require_key(f"{module}.weight")
        indices = self._settings.trainable_token_indices
        if isinstance(indices, dict):
            indices = next(
                (token_ids for name, token_ids in indices.items() if module.endswith(name)), []
            )
        weight = self.tensors[key]
        fits = indices and rows.shape == (len(indices), *weight.shape[1:]) and rows.dtype in FLOATS
        if not fits or max(indices) >= weight.shape[0] or len(set(indices)) < len(indices):
            raise _build_mismatch_error(
                f"{module}.{TRAINABLE_TOKENS}", rows, "trainable_token_indices and the base"
            )
        weight, rows = (cast(tensor, self.choose_dtype(weight), key) for tensor in (weight, rows))
        pieces, next_row = [], 0
        for token_id, position in sorted(
            (token_id, position) for position, token_id in enumerate(indices)
        ):
            pieces += [
                narrow(weight, 0, next_row, token_id),
                narrow(rows, 0, position, position + 1),
            ]
            next_row = token_id + 1
        pieces.append(narrow(weight, 0, next_row, weight.shape[0]))
        self.tensors[key] = concat([piece for piece in pieces if piece.size])


def _build_mismatch_error(name: str, tensor: Tensor, what: str) -> CkptflowError:
    return CkptflowError(
        f"{name} is {list(tensor.shape)} of {tensor.dtype}, which does not fit {what}. "
        "Check source.base and the adapter's config."
    )
