"""What networks.py times: models of timm and transformers with random weights, and graphs that are
bound by memory. A maker takes nothing, and builds on PyTorch's default device."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
import transformers as T

aten, HALF = torch.ops.aten, torch.bfloat16


@dataclass
class Network:
    model: Callable
    args: tuple
    kwargs: dict = field(default_factory=dict)
    loss: Callable | None = None  # of the first result; a step then has a backward pass too
    is_stateful: bool = False  # each call extends a cache


def channels_last(*shape, dtype=HALF):
    return torch.randn(shape, dtype=dtype).contiguous(memory_format=torch.channels_last)


def tokens(*shape):
    return torch.randint(30000, shape)


def vision(name, batch=64, trains=False):
    import timm

    dtype = torch.float32 if trains else HALF
    model = timm.create_model(name).to(dtype, memory_format=torch.channels_last)
    loss = (lambda y: y.float().logsumexp(1).mean()) if trains else None
    return Network(model, (channels_last(batch, 3, 224, 224, dtype=dtype),), loss=loss)


def whisper():
    heads = {"encoder_attention_heads": 12, "decoder_attention_heads": 12}
    layers = {"encoder_layers": 6, "decoder_layers": 1}
    config = T.WhisperConfig(d_model=768, encoder_ffn_dim=3072, **heads, **layers)
    return Network(T.WhisperModel(config).encoder.to(HALF), (torch.randn(8, 80, 3000, dtype=HALF),))


def llama(decodes):
    config = T.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=8,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=4096,
    )
    model = T.LlamaForCausalLM(config).to(HALF).eval()
    if not decodes:
        return Network(model, (tokens(2, 2048),), {"use_cache": False, "logits_to_keep": 1})
    cache = T.StaticCache(config=config, max_cache_len=2048)
    model(tokens(1, 512), past_key_values=cache)
    kwargs = {"position_ids": torch.tensor([[512]]), "past_key_values": cache}
    return Network(model, (tokens(1, 1),), kwargs, is_stateful=True)


def experts():
    config = T.Qwen3MoeConfig(
        vocab_size=32000,
        hidden_size=2048,
        moe_intermediate_size=768,
        num_hidden_layers=2,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=32,
        num_experts_per_tok=4,
    )
    return Network(T.Qwen3MoeModel(config).to(HALF), (tokens(2, 2048),), {"use_cache": False})


def gpt2_training():
    config, x = T.GPT2Config(n_layer=6, attn_pdrop=0, resid_pdrop=0, embd_pdrop=0), tokens(8, 1024)
    kwargs = {"labels": x, "use_cache": False}
    return Network(T.GPT2LMHeadModel(config), (x,), kwargs, loss=lambda loss: loss)


def one_picture(config):
    return Network(T.AutoModel.from_config(config), (torch.randn(1, 3, 224, 224),))


def minilm():
    model = T.BertModel(T.BertConfig(num_attention_heads=12, **SMALL))
    return Network(model, (tokens(8, 128),))


SMALL = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
MODELS = {
    "cuda": {
        "resnet50-b1": partial(vision, "resnet50", batch=1),
        "efficientnet": partial(vision, "efficientnet_b0"),
        "convnext": partial(vision, "convnext_tiny"),
        "convnext-train": partial(vision, "convnext_tiny", trains=True),
        "vit": partial(vision, "vit_base_patch16_224"),
        "swin": partial(vision, "swin_tiny_patch4_window7_224"),
        "whisper": whisper,
        "llama-prefill": partial(llama, decodes=False),
        "llama-decode": partial(llama, decodes=True),
        "gpt2-train": gpt2_training,
        "moe": experts,
    },
    "cpu": {
        "resnet50": partial(one_picture, T.ResNetConfig()),
        "mobilenet2": partial(one_picture, T.MobileNetV2Config(tf_padding=False)),
        "minilm": minilm,
        "vit": partial(one_picture, T.ViTConfig(num_attention_heads=6, **SMALL)),
    },
}


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.float(), labels)


def rotary(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def layer_norm_backward(dy, x, mean, rstd, w):
    return aten.native_layer_norm_backward(dy, x, w.shape, mean, rstd, w, w, [True] * 3)


def depthwise(x, w):
    return F.conv2d(x, w, padding=3, groups=len(w))


def depthwise_wgrad(dy, x, w):
    geometry = [1, 1], [3, 3], [1, 1], False, [0, 0], len(w)
    return aten.convolution_backward(dy, x, w, None, *geometry, [False, True, False])[1]


def graph(function, *makers):
    """An argument's maker may be a shape."""

    def make(maker):
        if callable(maker):
            return maker()
        return torch.randn(maker, dtype=HALF)

    return lambda: Network(function, tuple(map(make, makers)))


ROWS, STATISTIC = (16384, 4096), partial(torch.rand, 16384, 1)
IMAGE, FILTER = partial(channels_last, 64, 96, 56, 56), (96, 1, 7, 7)
MEMORY_BOUND = {
    "cross-entropy": graph(cross_entropy, (8192, 50257), partial(tokens, 8192)),
    "softmax": graph(lambda x: x.softmax(-1), (2048, 128256)),
    "group-norm-silu": graph(
        lambda x: F.silu(F.group_norm(x, 32)), partial(channels_last, 8, 320, 128, 128)
    ),
    "transpose": graph(lambda x: x.t().contiguous(), (8192, 8192)),
    "rotary": graph(rotary, (8, 2048, 32, 128), (1, 2048, 1, 128), (1, 2048, 1, 128)),
    "layer-norm-backward": graph(layer_norm_backward, ROWS, ROWS, STATISTIC, STATISTIC, (4096,)),
    "depthwise": graph(depthwise, IMAGE, FILTER),
    "depthwise-wgrad": graph(depthwise_wgrad, IMAGE, IMAGE, FILTER),
}
