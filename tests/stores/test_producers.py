"""The fixtures themselves: a reference that equalled the untrained model would prove nothing."""

import pytest
import torch

from tests import models
from tests.stores.producers.kinds import ADAPTERS, ADAPTERS_IN_SHARDS, QUANTISED


@pytest.mark.trainers
@pytest.mark.parametrize("kind", ADAPTERS | ADAPTERS_IN_SHARDS)
def test_an_adapter_changes_its_base(made, kind):
    merged, base = (models.saved_tensors(folder) for folder in (made(kind).hf, made(kind).base))
    assert any(not torch.equal(merged[key], tensor) for key, tensor in base.items())


@pytest.mark.trainers
@pytest.mark.parametrize("kind", QUANTISED)
def test_quantised_weights_come_with_plain_ones(made, kind):
    stored, plain = (models.saved_tensors(folder) for folder in (made(kind).ckpt, made(kind).hf))
    assert any("scale" in key for key in stored)
    assert {tensor.dtype for tensor in plain.values()} == {torch.bfloat16}
