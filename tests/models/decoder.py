"""A random decoder layer as data, with no transformers, and what it computes in float64."""

import itertools

import torch

from tritonark import Int4Weight
from tritonark.kernels._calls import LinearCall, MoeCall
from tritonark.kernels._decoder import Norm, Router
from tritonark.kernels._gating import ACTIVATIONS
from tritonark.kernels._plan import mapped
from tritonark.models.decoder._binding import Stack
from tritonark.models.decoder._layer import Attention, Dense, Layer, Mixture
from tritonark.models.decoder._run import Run
from tritonark.models.decoder._watch import Watch
from tritonark.nn import Int4Experts, Int4Linear


class RandomLayer:
    """With `extras` it has every norm, biases, a cap, sinks and a window. A quarter of each head does not turn."""

    def __init__(
        self, width, inner, heads, kv_heads, dim, experts=0, top=2, extras=False, dtype=torch.float32, group=32
    ):
        self.watch, self.modules, self.floats = Watch(torch.empty(0).device), [], {}
        self.width, self.pairs, self.dtype, self.extras, self.group = width, dim * 3 // 8, dtype, extras, group
        qkv = tuple(self._linear(count * dim, width) for count in (heads, kv_heads, kv_heads))
        options = (5, 3.0, self._parameter(heads)) if extras else (None, None, None)
        norms = self._norm(dim, extras), self._norm(dim, extras)
        attention = Attention(qkv, self._linear(width, heads * dim), *norms, heads, kv_heads, dim, dim**-0.5, *options)
        if experts:
            router = Router(self._parameter(experts, width), self._parameter(experts) if extras else None, top, extras)
            module = Int4Experts(self._weight(experts, 2 * inner, width), self._weight(experts, width, inner))
            weights = [self._held(module, name) for name in ("w1", "w2")]
            feed_forward = Mixture(router, MoeCall(None, None, None, False, (), *weights))
        else:
            gate_and_up = self._linear(inner, width), self._linear(inner, width)
            feed_forward = Dense(gate_and_up, ACTIVATIONS["silu"], self._linear(width, inner))
        norms = [self._norm(width, wanted) for wanted in (True, extras, True, extras, True)]
        self.layer = Layer(norms[0], attention, norms[1], norms[2], feed_forward, norms[3], 0.5 if extras else 1.0)
        self.last_norm, self.run = norms[4], Run(Stack([self.layer], norms[4], False, self.watch))

    def _weight(self, *shape):
        return Int4Weight.quantize((torch.randn(shape) * shape[-1] ** -0.5).to(self.dtype), self.group)

    def _held(self, module, name):
        self.modules.append(module)
        weight = self.watch.weight(module, name)
        self.floats[weight.words] = getattr(module, name).dequantize(torch.float64).cpu()
        return weight

    def _parameter(self, *shape):
        self.modules.append(module := torch.nn.ParameterDict({"x": torch.randn(shape).to(self.dtype) / 4}))
        buffer = self.watch.parameter(module, "x")
        self.floats[buffer] = module["x"].detach().double().cpu()
        return buffer

    def _norm(self, width, wanted):
        return Norm(self._parameter(width), 1e-5, 1.0) if wanted else None

    def _linear(self, outputs, inputs):
        weight = self._held(Int4Linear(self._weight(outputs, inputs)), "weight")
        return LinearCall(None, self._parameter(outputs) if self.extras else None, False, (), weight)

    def __call__(self, x, angles, store, mask=None):
        pair = angles.cos().to(self.dtype), angles.sin().to(self.dtype)
        return self.run(x, [pair], [store], mask, 0, self.watch.tensors())

    def exact(self, x, angles, mask):
        """For whole sequences."""
        with torch.device("cpu"):
            layer, last = mapped(lambda leaf: self.floats.get(leaf, leaf), (self.layer, self.last_norm))
            return _exact(layer, last, x.double().cpu(), angles.double().cpu(), mask.cpu())


def _normed(x, norm):
    return x if norm is None else x / (x.square().mean(-1, True) + norm.epsilon).sqrt() * (norm.weight + norm.offset)


def _product(x, call):
    return x @ call.weight.words.T + (0 if call.bias is None else call.bias)


def _attended(x, attention, angles, mask):
    q, k, v = (_product(x, call).unflatten(2, (-1, attention.dim)) for call in attention.qkv)
    q, k, pairs = _normed(q, attention.q_norm), _normed(k, attention.k_norm), angles.shape[2]
    for each in q, k:
        turned = torch.complex(each[..., :pairs], each[..., pairs : 2 * pairs]) * (1j * angles[:, :, None]).exp()
        each[..., : 2 * pairs] = torch.cat([turned.real, turned.imag], -1)
    k, v = (each.repeat_interleave(attention.heads // attention.kv_heads, 2) for each in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * attention.scale
    scores = scores if attention.softcap is None else (scores / attention.softcap).tanh() * attention.softcap
    distance = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
    shares = scores.exp() * ((distance >= 0) & (distance < (attention.window or 1e9)) & mask[:, None, None])
    total = shares.sum(3, True) + (1e-300 if attention.sinks is None else attention.sinks.exp()[:, None, None])
    return _product(torch.einsum("bhqk,bkhd->bqhd", shares / total, v).flatten(2), attention.output)


def _fed_forward(x, part):
    if isinstance(part, Dense):
        gate, up = (_product(x, call) for call in part.gate_and_up)
        return _product(gate * gate.sigmoid() * up, part.down)
    router, out = part.router, torch.zeros_like(x)
    shares, ids = (x @ router.weight.T + (0 if router.bias is None else router.bias)).softmax(2).topk(router.top)
    shares = shares / shares.sum(2, True) if router.renormalizes else shares
    for place in itertools.product(*map(range, ids.shape)):
        gate, up = (part.experts.w1.words[ids[place]] @ x[place[:2]]).chunk(2)
        out[place[:2]] += shares[place] * part.experts.w2.words[ids[place]] @ (gate * gate.sigmoid() * up)
    return out


def _exact(layer, last_norm, x, angles, mask):
    branch = _attended(_normed(x, layer.before_attention), layer.attention, angles, mask)
    x = x + layer.multiplier * _normed(branch, layer.after_attention)
    branch = _fed_forward(_normed(x, layer.before_feed_forward), layer.feed_forward)
    return _normed(x + layer.multiplier * _normed(branch, layer.after_feed_forward), last_norm)
