import itertools
import os

import pytest

import ckptflow
from ckptflow.base.runner import no_tick
from ckptflow.output import slabs
from ckptflow.output.settings import make_target
from ckptflow.tensors import blocking, stream
from tests import models, support

TARGETS = [
    ("hf", {}),
    ("meta", {"tp": 4, "embedding_split": "width"}),
    ("megatron", {"tp": 4, "pp": 2}),
    ("megatron_dist", {}),
    ("mindspore", {}),
]


def plan_of(source, target, slab_bytes=90_000, **settings):
    return support.planned(
        support.read(source)[1], make_target(target, **settings), slab_bytes=slab_bytes
    )


@pytest.fixture(scope="module")
def meta_source(hf_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("meta") / "m"
    return ckptflow.convert(hf_model("llama3_tied"), folder, "meta", tp=2).path


@pytest.mark.parametrize(("target", "settings"), TARGETS)
def test_save_reads_each_weight_once(meta_source, tmp_path, monkeypatch, target, settings):
    # With smaller slabs the padded embedding is cut up, and each piece averages the rows anew.
    plan = plan_of(meta_source, target, slab_bytes=300_000, **settings)
    assert len(plan.slabs) > 2
    for file in plan.weights:
        (tmp_path / file.name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file.name).touch()
    real, lengths = os.preadv, []
    monkeypatch.setattr(os, "preadv", lambda *call: lengths.append(real(*call)) or lengths[-1])
    for slab in plan.slabs:
        slabs.save(slab, str(tmp_path), None, str(tmp_path / "receipt"), no_tick)
    model = models.decoder("llama3_tied")
    weights = sum(4 * p.numel() for p in model.parameters())
    # The rows that padding averages are read again, and this embedding has no others.
    averaged = 4 * model.lm_head.weight.numel() if target.startswith("megatron") else 0
    assert sum(lengths) == weights + averaged


@pytest.mark.parametrize(("target", "settings"), TARGETS)
def test_the_block_size_changes_no_byte(meta_source, tmp_path, monkeypatch, target, settings):
    whole = ckptflow.convert(meta_source, tmp_path / "a", target, dtype="float16", **settings)
    for module in (blocking, stream):
        monkeypatch.setattr(module, "BLOCK_BYTES", 5000)
    pieces = ckptflow.convert(meta_source, tmp_path / "b", target, dtype="float16", **settings)
    assert (whole.path / "SHA256SUMS").read_text() == (pieces.path / "SHA256SUMS").read_text()


@pytest.mark.parametrize(("target", "settings"), TARGETS)
def test_no_two_slabs_of_a_wave_touch_one_page(meta_source, target, settings):
    plan = plan_of(meta_source, target, **settings)
    pages = [
        {
            (write.file, page)
            for copy in slab
            for write in copy.writes
            for page in range(write.offset // 65536, (write.offset + write.length - 1) // 65536 + 1)
        }
        for slab in plan.slabs
    ]
    waves = slabs.waves(plan.slabs)
    assert sorted(itertools.chain(*waves)) == list(range(len(plan.slabs)))
    assert any(len(wave) > 1 for wave in waves)
    for wave in waves:
        assert all(pages[a].isdisjoint(pages[b]) for a, b in itertools.combinations(wave, 2))
