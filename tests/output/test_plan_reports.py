"""What the history shows of a plan can be drawn for every model: a fault there ends the run."""

from xml.etree import ElementTree

import pytest

from ckptflow import conversion
from ckptflow.base.runner import Runner
from ckptflow.families.registry import VISION_FAMILIES
from ckptflow.layouts.megatron.stacks import STACKS
from ckptflow.output.settings import Request, make_target
from ckptflow.report.rank_picture import rank_picture
from ckptflow.source.settings import Source
from tasks.artifacts import list_name_mapping
from tests import model_configs, models, vision_models


def convert_and_report(source, output, target, **options):
    """Return the output's folder and the name mapping, as one text."""
    rows = []

    def report(plan):
        assert ElementTree.fromstring(rank_picture(plan)).findall("{*}rect")
        rows.extend(" ".join(row) for row in list_name_mapping(plan))

    request = Request(
        source=Source(path=str(source)), target=make_target(target, **options), output=str(output)
    )
    conversion.convert(request, Runner(), report)
    return output, "\n".join(rows)


@pytest.mark.parametrize("name", [name for name in model_configs.ALL if "vision" not in name])
def test_a_text_model(name, hf_model, tmp_path):
    dist, _ = convert_and_report(hf_model(name), tmp_path / "dist", "megatron_dist")
    _, mapping = convert_and_report(dist, tmp_path / "hf", "hf")
    assert "from embedding.word_embeddings.weight to " in mapping


def test_a_model_whose_shared_experts_are_empty(tmp_path):
    hf = models.save("deepseek_v3", tmp_path / "source", n_shared_experts=0)
    dist, _ = convert_and_report(hf, tmp_path / "dist", "megatron_dist")
    _, mapping = convert_and_report(dist, tmp_path / "hf", "hf")
    assert "shared" not in mapping


@pytest.mark.parametrize("name", vision_models.MODELS)
def test_a_vision_language_model(name, vision_model, tmp_path):
    family = VISION_FAMILIES[vision_models.model_type_of(name)]
    for stack in filter(family.stacks.get, STACKS):
        if (name, stack) == ("gemma3", "verl"):  # which takes only the published sizes
            continue
        pp = 1 if (name, stack) == ("gemma4", "bridge") else 2
        ranks, _ = convert_and_report(
            vision_model(name), tmp_path / stack, "megatron", stack=stack, tp=2, pp=pp
        )
        _, mapping = convert_and_report(ranks, tmp_path / f"{stack}.hf", "hf")
        assert f"to {family.text_prefix}embed_tokens.weight" in mapping
