"""Public models in Megatron-LM's training loop. The losses count every row, padding included."""

import shutil
from pathlib import Path

import pytest
import transformers

import ckptflow
from tests.layouts.megatron.processes import Split
from tests.training import reference

pytestmark = pytest.mark.training
LENGTH = 192  # enough for the rounding of bfloat16 to average out
TEXT = (
    "The river rises in the hills to the north of the town and flows south through farmland for "
    "about forty miles before it reaches the sea. For most of the year it is shallow enough to "
    "cross on foot, but in the spring the melting snow can raise it by several feet in a single "
    "night. The first bridge was built of wood, and the floods carried it away twice. The stone "
    "one that replaced it has five arches and still carries the main road, although heavy trucks "
    "must now take a longer route to the east. A market is held in the square every Saturday, "
    "where farmers sell cheese, apples and honey from stalls that their families have kept for "
    "generations. Visitors usually come in summer to walk along the old railway line, which closed "
    "after the last mill shut its doors. Those who stay until evening can watch herons fishing "
    "below the weir, and hear the church bell that once warned the lower streets of rising water. "
    "In winter the inns are quiet, and most of the boats are pulled up on the bank for repairs."
)
ROWS = ("real text", "random tokens")


@pytest.fixture
def work(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def assert_same_losses(folder, forward_pass, label, tolerance):
    expected = reference.losses(folder, forward_pass["samples"]).mean(1).tolist()
    found = forward_pass["losses"].mean(1).tolist()
    for row, ours, theirs in zip(ROWS, found, expected, strict=True):
        print(f"{label}, {row}: Megatron {ours:.4f}, transformers {theirs:.4f}")
    assert found == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(
    ("name", "target", "split"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "megatron", Split()),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "megatron_dist", Split()),
        ("openai-community/gpt2", "megatron", Split(tp=2)),
        ("openai-community/gpt2", "megatron_dist", Split()),
    ],
    ids=str,
)
def test_it_starts_at_transformers_loss_and_comes_back(name, target, split, train, work):
    output = ckptflow.convert(f"hf://{name}", work / "ours", target, **split.settings)
    hf = Path(output.manifest["source"]["path"])
    run = train(output, work / "run", split, length=LENGTH, rate=1e-4, text=TEXT)
    tokenizer = transformers.AutoTokenizer.from_pretrained(hf)
    text = [*tokenizer(TEXT).input_ids[:LENGTH], tokenizer.eos_token_id]
    assert run.first["samples"][0].tolist() == text
    assert_same_losses(hf, run.first, "first loss", tolerance=0.01)
    assert run.last["losses"][0].mean() < run.first["losses"][0].mean() - 0.1

    shutil.rmtree(output.path)  # the run's folder must be enough
    back = ckptflow.convert(work / "run", work / "back").path
    # In bfloat16, rounding alone moves the mean of these tokens by up to about 0.01.
    assert_same_losses(back, run.last, "after two steps", tolerance=0.02)
    returned = transformers.AutoTokenizer.from_pretrained(back)
    assert [*returned(TEXT).input_ids[:LENGTH], returned.eos_token_id] == text
