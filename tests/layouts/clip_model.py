"""A CLIP of torch's own layers under OpenAI's names: a judge that shares nothing with ours."""

from collections import OrderedDict

import torch
from torch import nn

from tests import models

WIDTH, HEADS, TEXT_WIDTH, TEXT_HEADS = 48, 4, 30, 3
PATCH, IMAGE, EMBED, VOCABULARY, CONTEXT = 5, 20, 22, 101, 9
_DRAW = torch.Generator().manual_seed(0)
IMAGES = torch.randn(2, 3, IMAGE, IMAGE, generator=_DRAW)
TEXTS = torch.randint(3, VOCABULARY - 2, (3, CONTEXT), generator=_DRAW)
TEXTS[[0, 1, 2], [4, 8, 6]] = VOCABULARY - 1  # end of text


class QuickGelu(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)


class Block(nn.Module):
    def __init__(self, width, heads, activation, causal):
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = nn.MultiheadAttention(width, heads, batch_first=True)
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(OrderedDict(c_fc=up, gelu=activation(), c_proj=down))
        self.mask = torch.full((CONTEXT, CONTEXT), -torch.inf).triu(1) if causal else None

    def forward(self, x):
        normed = self.ln_1(x)
        x = x + self.attn(normed, normed, normed, attn_mask=self.mask)[0]
        return x + self.mlp(self.ln_2(x))


def stack(layers, *settings):
    blocks = nn.Sequential(*(Block(*settings) for _ in range(layers)))
    return nn.Sequential(OrderedDict(resblocks=blocks))


def blank(*shape):
    return nn.Parameter(torch.zeros(shape))


class Encoder(nn.Module):
    def __init__(self, width, heads, layers, activation):
        super().__init__()
        self.conv1 = nn.Conv2d(3, width, PATCH, PATCH, bias=False)
        self.class_embedding, self.proj = blank(width), blank(width, EMBED)
        self.positional_embedding = blank((IMAGE // PATCH) ** 2 + 1, width)
        self.ln_pre, self.ln_post = nn.LayerNorm(width), nn.LayerNorm(width)
        self.transformer = stack(layers, width, heads, activation, False)

    def forward(self, images):
        patches = self.conv1(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.class_embedding.expand(images.shape[0], 1, -1), patches], 1)
        x = self.transformer(self.ln_pre(x + self.positional_embedding))
        return self.ln_post(x[:, 0]) @ self.proj


class Clip(nn.Module):
    def __init__(self, width, heads, layers, activation):
        super().__init__()
        self.visual = Encoder(width, heads, layers, activation)
        self.token_embedding = nn.Embedding(VOCABULARY, TEXT_WIDTH)
        self.positional_embedding = blank(CONTEXT, TEXT_WIDTH)
        self.transformer = stack(2, TEXT_WIDTH, TEXT_HEADS, activation, True)
        self.ln_final = nn.LayerNorm(TEXT_WIDTH)
        self.text_projection, self.logit_scale = blank(TEXT_WIDTH, EMBED), blank()

    def forward(self, images, texts):
        x = self.ln_final(self.transformer(self.token_embedding(texts) + self.positional_embedding))
        text = x[torch.arange(texts.shape[0]), texts.argmax(-1)] @ self.text_projection
        image, text = (nn.functional.normalize(side) for side in (self.visual(images), text))
        return self.logit_scale.exp() * image @ text.T


def build(activation=QuickGelu, width=WIDTH, heads=HEADS, layers=3):
    return models.randomise(Clip(width, heads, layers, activation)).requires_grad_(False)
