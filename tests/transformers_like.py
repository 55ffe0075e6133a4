"""Small networks with the structure of today's transformers, detectors and U-Nets."""

import math

import torch
from torch import nn
from torch.nn import functional

WIDTH, HEADS, WORDS = 24, 3, 50


class Block(nn.Module):
    """Attention is spelt as `style` says: by PyTorch's own function, or out in full."""

    def __init__(self, style, gelu="none"):
        super().__init__()
        self.style, self.norms = style, nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 40), nn.GELU(gelu), nn.Linear(40, WIDTH))
        for norm in self.norms:
            norm.weight.data.uniform_(0.5, 1.5), norm.bias.data.normal_()

    def forward(self, x, mask=None):
        n, length, _ = x.shape
        parts = self.qkv(self.norms[0](x)).split(WIDTH, 2)
        q, k, v = (each.view(n, length, HEADS, -1).transpose(1, 2) for each in parts)
        if self.style in ("sdpa", "causal"):
            y = functional.scaled_dot_product_attention(
                q, k, v, mask, is_causal=self.style == "causal"
            )
        elif self.style == "merged heads":
            q, k, v = (each.reshape(n * HEADS, length, -1) for each in (q, k, v))
            scores = torch.bmm(q * 0.3, k.transpose(1, 2)).view(n, HEADS, length, length)
            scores = scores.masked_fill(~mask, -math.inf).view(n * HEADS, length, length)
            y = torch.bmm(scores.softmax(-1), v).view(n, HEADS, length, -1)
        else:
            bias = (1 - mask.float()) * torch.finfo(torch.float32).min
            y = (q @ k.transpose(2, 3) / math.sqrt(WIDTH // HEADS) + bias).softmax(-1) @ v
        x = x + self.out(y.transpose(1, 2).reshape(n, length, WIDTH))
        return x + self.mlp(self.norms[1](x))


class Text(nn.Module):
    """Like BERT, or with `is_causal` like GPT-2, whose last layer shares the embeddings."""

    def __init__(self, style, is_causal=False):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(8192, WIDTH)
        self.blocks = nn.ModuleList(Block(style, "tanh" if is_causal else "none") for _ in range(2))
        self.style, self.is_causal = style, is_causal

    def forward(self, ids, mask):
        x = self.words(ids) + self.places((mask.cumsum(1) - 1).clamp(min=0))
        seen, places = mask[:, None, None].bool(), torch.arange(ids.shape[1])
        seen = seen & (places <= places[:, None]) if self.is_causal else seen
        for block in self.blocks:
            x = block(x, None if self.style == "causal" else seen)
        if self.is_causal:
            return x @ self.words.weight.T
        return functional.normalize((x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


class Vision(nn.Module):
    """Like DINOv2, whose positions are resized to the picture, with torchvision's kind of block."""

    def __init__(self):
        super().__init__()
        self.patches, self.block = nn.Conv2d(3, WIDTH, 4, 4), Block("sdpa")
        self.token = nn.Parameter(torch.randn(1, 1, WIDTH))
        self.places = nn.Parameter(torch.randn(1, WIDTH, 5, 5))
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)

    def forward(self, x):
        x = self.patches(x)
        x = x + functional.interpolate(self.places, x.shape[2:], mode="bicubic")
        x = self.block(
            torch.cat([self.token.expand(x.shape[0], -1, -1), x.flatten(2).transpose(1, 2)], 1)
        )
        return self.attention(x, x, x, need_weights=False)[0][:, 0]


class Segmenter(nn.Module):
    """A U-Net with each way up, and each padding mode."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"), nn.InstanceNorm2d(8, affine=True)
        )
        self.down = nn.Sequential(
            nn.Conv2d(8, 16, 3, 2, 1, padding_mode="replicate"), nn.GroupNorm(4, 16), nn.PReLU(16)
        )
        self.ups = nn.ModuleList(
            [
                nn.ConvTranspose2d(16, 5, 3, 2, 1, 1),
                nn.ConvTranspose2d(16, 4, 2, 2, 1, 1, groups=2, dilation=2),
                nn.PixelShuffle(2),
                nn.Upsample(scale_factor=2),
                nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True),
            ]
        )
        self.last = nn.Conv2d(8 + 5 + 4 + 4 + 32, 6, 3, padding=1, padding_mode="circular")

    def forward(self, x):
        low = self.down(x := self.first(x))
        high = [up(low) for up in self.ups]
        high[1] = (
            functional.pad(high[1], (1, 0, 0, 1)) if high[1].shape != high[0].shape else high[1]
        )
        y = self.last(torch.cat([x, *(each[..., : x.shape[2], : x.shape[3]] for each in high)], 1))
        return y, y.argmax(1)


class Detector(nn.Module):
    """A YOLO head: boxes from a softmax over distances, and the best few by their scores."""

    def __init__(self):
        super().__init__()
        self.levels = nn.ModuleList(
            nn.Sequential(nn.Conv2d(3, 8, 3, stride, 1), nn.SiLU(), nn.Conv2d(8, 4 * 5 + 3, 1))
            for stride in (2, 4)
        )

    def forward(self, x):
        y = torch.cat([level(x).flatten(2) for level in self.levels], 2)
        bins, classes = y.split((20, 3), 1)
        distances = (bins.view(x.shape[0], 4, 5, -1).softmax(2) * torch.arange(5.0)[:, None]).sum(2)
        boxes = distances.transpose(1, 2).clone()
        boxes[..., 2:] = boxes[..., :2] + boxes[..., 2:].exp()
        scores, best = classes.sigmoid().amax(1).topk(9)
        return boxes.gather(1, best[..., None].repeat(1, 1, 4)), scores, best % 7, best // 7
