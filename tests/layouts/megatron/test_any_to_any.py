"""For random architectures, the route that a model takes leaves no trace."""

import random

import pytest
import torch

import ckptflow
from tests import model_configs, models, support

pytestmark = pytest.mark.megatron


def divisors(number):
    return [n for n in range(1, number + 1) if number % n == 0]


def random_model(draw):
    name = draw.choice(list(model_configs.DECODERS))
    groups, head_dim = draw.choice([1, 2, 3, 4]), draw.choice([4, 12, 20])
    heads = groups * draw.choice([1, 2, 4])
    sizes = {
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "head_dim": head_dim,
        "hidden_size": heads * draw.choice([head_dim, head_dim, 8]),
        "intermediate_size": 12 * draw.randint(1, 4),
        "num_hidden_layers": draw.choice([1, 2, 3, 4, 4, 6, 8]),
        "vocab_size": draw.choice([37, 128, 132, 301]),
        "tie_word_embeddings": draw.random() < 0.4,
    }
    if name == "mistral":
        sizes["sliding_window"] = draw.choice([None, 7])
    model = models.decoder(name, seed=draw.randrange(1000), **sizes)
    return model.to(draw.choice([torch.float32, torch.float16, torch.bfloat16]))


def random_megatron(draw, config):
    heads, groups = config.num_attention_heads, config.num_key_value_heads
    ffn = getattr(config, "moe_intermediate_size", config.intermediate_size)
    fused, layers = (heads + 2 * groups) * config.head_dim, config.num_hidden_layers
    tps = [n for n in divisors(heads) if not (ffn % n or fused % n or (n % groups and groups % n))]
    settings = {"tp": draw.choice(tps), "norms": draw.choice(["te", "local"])}
    settings["ep"] = draw.choice(divisors(getattr(config, "num_local_experts", 1))[:3])
    if layers > 2 and draw.random() < 0.3:
        first = draw.randint(1, layers - 2)
        last = draw.randint(1, layers - first - 1)
        return settings | {"pp": 3, "first_stage_layers": first, "last_stage_layers": last}
    pp = draw.choice(divisors(layers)[:3])
    return settings | {"pp": pp, "vpp": draw.choice(divisors(layers // pp)) if pp > 1 else 1}


def random_layout(draw, config):
    """Only layouts that can hold this model, so that any refusal is a failure."""
    layouts = [("megatron", random_megatron(draw, config)) for _ in range(3)]
    layouts += [("megatron_dist", {"norms": draw.choice(["te", "local"])})]
    layouts += [("hf_bin", {"shards": draw.randint(1, 3)})]
    if config.model_type in ("llama", "mistral", "mixtral"):
        if config.rope_parameters["rope_type"] == "default":
            layouts.append(("mistral", {}))
        usual_heads = config.hidden_size == config.num_attention_heads * config.head_dim
        if config.model_type == "llama" and usual_heads:
            counts = (config.num_key_value_heads, config.intermediate_size, config.vocab_size)
            tps = [n for n in range(1, 5) if not any(count % n for count in counts)]
            split = draw.choice(["vocab", "width"])
            layouts += [("meta", {"tp": draw.choice(tps), "embedding_split": split})] * 2
            layouts += [("mindspore", {})] * 2
    return draw.choice(layouts)


@pytest.mark.parametrize("seed", range(60 // support.SPREAD))
def test_hf_to_a_to_b_to_hf(seed, tmp_path):
    draw = random.Random(seed)
    model = random_model(draw)
    model.save_pretrained(hf := tmp_path / "hf")
    (a, a_settings), (b, b_settings) = (random_layout(draw, model.config) for _ in "ab")
    print(model.config.model_type, a, a_settings, b, b_settings)

    first = ckptflow.convert(hf, tmp_path / "a", a, **a_settings).path
    second = ckptflow.convert(first, tmp_path / "b", b, **b_settings).path
    back = ckptflow.convert(second, tmp_path / "back").path
    direct = ckptflow.convert(hf, tmp_path / "direct", b, **b_settings).path

    models.assert_same_tensors(models.saved_tensors(back), models.saved_tensors(hf))
    assert (second / "SHA256SUMS").read_text() == (direct / "SHA256SUMS").read_text()
    tokens = models.TOKENS % model.config.vocab_size
    assert torch.equal(models.logits(back, tokens), models.logits(hf, tokens))
