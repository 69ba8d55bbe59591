"""Reads back what the GPU's quantizers staged for a dense call, in float64."""

import torch

from tests.attention import oracle


def at_own_keys(staged, sequences, keys):
    """[batch, head, key, ...] with zeros for the keys that the band cut off or that lie past the end."""
    cut = min(max((keys - sequences.max_queries) * sequences.bottom_right - sequences.left, 0), keys)
    return torch.cat([staged.new_zeros(*staged.shape[:2], cut, *staged.shape[3:]), staged[:, :, : keys - cut]], 2), cut


def quantized_dots(q, k, launch):
    """Q.K as docs/accuracy.md defines it, from the integers, scales and means that the quantizer wrote."""
    meta, (sequences, *_, statistics, result) = launch
    (_, heads, queries, dim), keys = q.shape, k.shape[2]
    scale, shift, exact_score = result.q_scales.data[:, :, :queries].double().unbind(3)
    rounded_k, cut = at_own_keys(oracle.integers(result.k.data) * result.k_scales.data[..., None], sequences, keys)
    products = oracle.dots(
        oracle.integers(result.q.data[:, :, :queries])[..., : rounded_k.shape[3]] * scale[..., None], rounded_k
    )
    if meta.nibbles:
        products += oracle.dots(result.means.data[..., :dim].repeat_interleave(64, 2)[:, :, :queries], k)
        is_exact = torch.arange(keys) == oracle.per_query_head(statistics.exact_keys + cut, heads)[..., None, None]
        products = torch.where(is_exact, exact_score[..., None], products)
    return products + shift[..., None]


def values(v, launch):
    """V as rounded to FP8, for the keys that lie in the band."""
    sequences, operands = launch[1][:2]
    in_order = operands.v.data.double().unflatten(2, (-1, 4, 2, 2)).transpose(3, 4).flatten(2, 5)
    scales = operands.value_peaks.view(torch.float32).double().clamp(min=1e-35)[:, :, None] / 448
    return at_own_keys(in_order * scales, sequences, v.shape[2])[0][..., : v.shape[3]].nan_to_num(0)


def integer_values(v, launch):
    """The same for int8, with the error that it allows."""
    meta, (sequences, operands, *_) = launch
    scales, (keys, dim) = operands.value_scales, v.shape[2:]
    in_order = operands.v.data.unflatten(2, (-1, 4, 2, 2) if meta.values_transposed else (-1, 16, 2))
    integers, of_keys = (
        at_own_keys(x, sequences, keys)[0]
        for x in (
            in_order.transpose(3, 4).flatten(2, -2)[..., :dim],
            scales.keys.data[..., None].double().nan_to_num(0),
        )
    )
    mean, factors = scales.channels[..., :dim].double().split(1, 2)
    return oracle.integer_values(integers, of_keys, factors, mean, 127)
