"""4-bit weights and their products in float64, written apart from the package."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

import tritonark
from tests import devices
from tests.launches import launched
from tritonark import Int4Weight

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
OPS = {None: tritonark.w4a16_linear, "int8": tritonark.w4a8_linear}
FLOAT32_ERROR = 2e-6  # kernel error, as a share of the sum of the products' magnitudes

dtypes = st.sampled_from(DTYPES)
group_sizes = st.sampled_from([32, 64, 128, 256, -1])
groupings = st.sampled_from(["regular", "regular", "act-order", "uneven"])
if devices.is_gpu():
    # One for each kind of loop, and for the extremes of the tiles.
    PATHS = [{"block_m": 16, "splits": 3}, {"block_m": 64, "block_n": 128, "warps": 4, "depth": 128, "splits": 1}]
    configs = st.sampled_from(
        [None, None, *PATHS, {"block_m": 32, "block_n": 128, "warps": 8, "descriptors": 1, "prescale": 1}]
    )
else:
    PATHS = [{"stream_rows": 0}, {"stream_rows": 2048}]
    configs = st.none() | st.fixed_dictionaries(
        {},
        optional={
            "stream_rows": st.sampled_from([0, 3, 100]),
            "block_m": st.sampled_from([1, 7, 40, 2048]),
            "block_n": st.sampled_from([32, 96, 1024]),
        },
    )


def words(values, bits=4):
    """Packs the last axis into int32, first in the lowest bits."""
    padded = F.pad(values.long(), (0, -values.shape[-1] % (32 // bits))).unflatten(-1, (-1, 32 // bits))
    return (padded << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


class Truth(NamedTuple):
    values: torch.Tensor  # [..., N, K]
    zeros: torch.Tensor  # [..., N, G]
    scales: torch.Tensor  # [..., N, G]
    groups: torch.Tensor  # [..., K]

    @classmethod
    def random(cls, *shape, group_size=128, grouping="regular", dtype=torch.float16, spread=1.0):
        """Scales have either sign, and their sizes differ by a factor of about e ** spread."""
        *experts, outputs, inputs = shape
        groups = (torch.arange(inputs) // (inputs if group_size == -1 else group_size)).expand(*experts, inputs)
        count = int(groups.max()) + 1
        if grouping == "act-order":
            groups = groups.gather(-1, torch.rand(groups.shape).argsort())
        elif grouping == "uneven":
            groups = (count * torch.rand(groups.shape) ** 2).long()
        per_group = (*experts, outputs, count)
        scales = (spread * torch.randn(per_group)).exp() * torch.randn(per_group).sign() / (8 * inputs**0.5)
        return cls(torch.randint(16, shape), torch.randint(16, per_group), scales.to(dtype), groups)

    def matrix(self):
        index = self.groups.unsqueeze(-2).expand_as(self.values)
        return (self.values - self.zeros.gather(-1, index)) * self.scales.double().gather(-1, index)

    def weight(self):
        zeros = words(self.zeros.mT).mT
        return Int4Weight.from_compressed_tensors(
            words(self.values), self.scales, self.values.shape, zeros, self.groups
        )

    def expert(self, index):
        return type(self)(*(x[index] for x in self))


class Int8Truth(Truth):
    @classmethod
    def random(cls, *shape, **options):
        _, zeros, scales, groups = Truth.random(*shape, **options)
        return cls(torch.randint(256, shape), torch.randint(256, zeros.shape), scales / 16, groups)

    def weight(self):
        tensors = words(self.values, 8), self.scales, self.values.shape, words(self.zeros.mT, 8).mT, self.groups
        return Int4Weight.from_compressed_tensors(*tensors, bits=8)


class Mxfp4Truth(Truth):
    """Its `values` are codes, and its `zeros` the bytes of the scales."""

    @classmethod
    def random(cls, *shape, **_):
        *leading, inputs = shape
        exponents = torch.randint(-8, -4, (*leading, inputs // 32))
        groups = (torch.arange(inputs) // 32).expand(*shape[:-2], inputs)
        return cls(torch.randint(16, shape), exponents + 127, (2.0**exponents).bfloat16(), groups)

    def matrix(self):
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
        powers = sizes.new_tensor([2.0 ** (byte - 127) for byte in range(255)])
        return torch.cat([sizes, -sizes])[self.values] * powers[self.zeros].repeat_interleave(32, -1)

    def tensors(self):
        blocks = (self.values[..., ::2] + 16 * self.values[..., 1::2]).unflatten(-1, (-1, 16))
        return blocks.to(torch.uint8), self.zeros.to(torch.uint8)

    def weight(self):
        return Int4Weight.from_mxfp4(*self.tensors())


def rounded_to_8_bits(x, groups, block):
    """The rounded values, and how far off each may be because it lies on a tie, as far as float32 can tell."""
    rounded, doubt = torch.zeros_like(x), torch.zeros_like(x)
    for group in groups.unique():
        for part in torch.where(groups == group)[0].split(block):
            scale = (x[..., part].abs().amax(-1, keepdim=True) / 127).clamp(min=1e-300)
            steps = x[..., part] / scale
            rounded[..., part] = steps.round() * scale
            doubt[..., part] = ((steps - steps.round()).abs() > 0.499) * scale
    return rounded, doubt


def product(x, truth, weight, act_dtype, launch=None):
    """The exact result, and the most that a kernel may differ from each element. `launch` is a GPU's."""
    x, matrix = x.double(), truth.matrix()
    if devices.is_gpu() and launch and launch.meta.prescaled:
        matrix = matrix.to(truth.scales.dtype).double()
    x, doubt = rounded_to_8_bits(x, truth.groups, weight._packed.format.block) if act_dtype else (x, 0)
    return x @ matrix.T, (FLOAT32_ERROR * x.abs() + doubt) @ matrix.abs().T


def assert_tight(out, expected, allowed):
    info = torch.finfo(out.dtype)
    rounding = info.eps / 2 * (expected.abs() + allowed + info.smallest_normal)
    assert out.shape == expected.shape
    excess = (out.double() - expected).abs() - allowed - rounding
    assert (excess <= 0).all(), f"{int((~(excess <= 0)).sum())} elements are off, by up to {float(excess.max()):.3g}"


def check_linear(x, truth, act_dtype, bias=None, config=None):
    weight = truth.weight()
    with launched("gemm") as launches:
        out = OPS[act_dtype](x, weight, bias, config=config)
    expected, allowed = product(x, truth, weight, act_dtype, *launches)
    if bias is not None:
        expected, allowed = expected + bias, allowed + FLOAT32_ERROR * bias.double().abs()
    assert out.dtype == x.dtype and out.is_contiguous()
    assert_tight(out, expected, allowed)
    return out


def random_experts(experts, hidden, inner, kind=Truth, parts=2, **options):
    return kind.random(experts, parts * inner, hidden, **options), kind.random(experts, hidden, inner, **options)


def gated(both, slack, activation="silu", alpha=None, limit=None):
    """An expert's activation, and the error that it carries on. No gate's slope is above 1.13."""
    if activation == "relu2":
        return both.relu().square(), slack * (2 * both.abs() + slack)
    (gate, up), (gate_slack, up_slack) = both.chunk(2, 1), slack.chunk(2, 1)
    if limit := limit or (7.0 if activation == "gpt_oss" else None):
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "gpt_oss":
        curve, up = gate * torch.sigmoid((alpha or 1.702) * gate), up + 1
    else:
        curve = F.silu(gate) if activation == "silu" else F.gelu(gate, approximate=activation[5:] or "none")
    steepest = 1.1 if activation == "silu" else 1.13
    return curve * up, steepest * gate_slack * up.abs() + up_slack * curve.abs()


def random_routing(tokens, experts, k):
    return torch.randn(tokens, experts).softmax(1).topk(k)


def with_bias(result, slack, bias, expert):
    return (
        (result, slack)
        if bias is None
        else (result + bias[expert], slack + FLOAT32_ERROR * bias[expert].double().abs())
    )


def check_moe(x, first, second, weights, ids, act_dtype, config=None, bias1=None, bias2=None, **gate):
    """Against a loop over the experts, with the first product's error bound carried through the second."""
    w1, w2 = first.weight(), second.weight()
    with launched("gemm") as launches:
        out = tritonark.fused_moe(
            x, w1, w2, weights, ids, act_dtype=act_dtype, config=config, bias1=bias1, bias2=bias2, **gate
        )
    narrows = devices.is_gpu() or (
        x.dtype == torch.bfloat16 and tritonark.backend_for("cpu").isa in ("avx512_bf16", "amx")
    )
    rounding = torch.finfo(x.dtype).eps / 2 if narrows and not act_dtype else 0
    expected, allowed = torch.zeros(2, *x.shape, dtype=torch.float64)
    for expert in range(len(first.values)):
        tokens, choices = torch.where(ids == expert)
        both, slack = product(x[tokens], first.expert(expert), w1, act_dtype, *launches[:1])
        inner, inner_slack = gated(*with_bias(both, slack, bias1, expert), **gate)
        inner_slack += rounding * inner.abs()
        down, slack = with_bias(*product(inner, second.expert(expert), w2, act_dtype, *launches[1:2]), bias2, expert)
        slack += inner_slack @ second.expert(expert).matrix().abs().T
        factors = weights[tokens, choices, None].double()
        expected.index_add_(0, tokens, down * factors)
        allowed.index_add_(0, tokens, slack * factors.abs())
    assert out.dtype == x.dtype
    assert_tight(out, expected, allowed)
    return out


def without_ties(x, truth):
    """`x` with zeros for the values that could round either way, in any expert."""
    block = truth.weight()._packed.format.block
    for groups in truth.groups.flatten(0, -2).tolist() * 2:
        x = x.masked_fill(rounded_to_8_bits(x.double(), torch.tensor(groups), block)[1] > 0, 0)
    return x
