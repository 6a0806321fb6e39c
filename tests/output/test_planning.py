import itertools
import os
import re
from pathlib import Path

import pytest
import torch
import transformers

import ckptflow
from ckptflow import conversion
from ckptflow.families import variants
from ckptflow.output import slabs
from ckptflow.output.settings import Request, make_target
from ckptflow.source.settings import Source
from ckptflow.tensors import stream
from tests import models

ROOT = Path(__file__).parents[2]
TARGETS = [
    ("hf", {}),
    ("meta", {"tp": 4, "embedding_split": "width"}),
    ("megatron", {"tp": 4, "pp": 2}),
    ("megatron_dist", {}),
    ("mindspore", {}),
]


def plan_of(source, target, **settings):
    chosen = make_target(target, **settings)
    request = Request(source=Source(path=str(source)), target=chosen, output="", slab_bytes=90_000)
    return conversion.plan_for(conversion.read(request.source)[1], request)


@pytest.fixture(scope="module")
def meta_source(hf_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("meta") / "m"
    return ckptflow.convert(hf_model("llama3_tied"), folder, "meta", tp=2).path


@pytest.mark.parametrize(("target", "settings"), TARGETS)
def test_save_reads_each_weight_once(meta_source, tmp_path, monkeypatch, target, settings):
    plan = plan_of(meta_source, target, **settings)
    for file in plan.weights:
        (tmp_path / file.name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file.name).touch()
    real, lengths = os.preadv, []
    monkeypatch.setattr(os, "preadv", lambda *call: lengths.append(real(*call)) or lengths[-1])
    for slab in plan.slabs:
        slabs.write_slab(slab, str(tmp_path))
    assert sum(lengths) == sum(4 * p.numel() for p in models.decoder("llama3_tied").parameters())


@pytest.mark.parametrize(("target", "settings"), TARGETS)
def test_the_block_size_changes_no_byte(meta_source, tmp_path, monkeypatch, target, settings):
    whole = ckptflow.convert(meta_source, tmp_path / "a", target, dtype="float16", **settings)
    monkeypatch.setattr(stream, "BLOCK_BYTES", 5000)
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


def test_the_worked_example_in_the_docs_adds_a_family(tmp_path, monkeypatch):
    page = (ROOT / "docs/architecture.md").read_text()
    declaration = re.search(r'```python\n("phi3": .*?)```', page, re.DOTALL)[1]

    monkeypatch.setitem(variants.VARIANTS, *eval(f"{{{declaration}}}", vars(variants)).popitem())
    sizes = {key: value for key, value in models.SIZES.items() if key != "head_dim"}
    config = transformers.Phi3Config(**sizes, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    models.randomise(transformers.Phi3ForCausalLM(config)).save_pretrained(tmp_path / "phi")

    ckptflow.convert(tmp_path / "phi", tmp_path / "megatron", "megatron", tp=2, pp=2)
    back = ckptflow.convert(tmp_path / "megatron", tmp_path / "back").path
    models.assert_same_tensors(models.saved_tensors(back), models.saved_tensors(tmp_path / "phi"))
    expected = models.logits(tmp_path / "phi")
    assert torch.equal(models.logits(back), expected)
    # With no record of its type it reads as a Llama, which shows whether the rows were cut right.
    (tmp_path / "megatron/ckptflow.json").unlink()
    llama = ckptflow.convert(tmp_path / "megatron", tmp_path / "llama").path
    assert isinstance(models.load_strictly(llama), transformers.LlamaForCausalLM)
    torch.testing.assert_close(models.logits(llama), expected, atol=1e-4, rtol=0)
