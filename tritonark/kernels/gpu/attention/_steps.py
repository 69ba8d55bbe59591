"""The steps of an attention call.

1. `_offsets.py` checks packed sequences.
2. `_decode.py` serves the sequences with few queries, unquantized. The rest is for the others.
3. `_smoothing.py` and `_quantize.py` make integers of Q and K, and `_values.py` or `_int8_values.py` narrows V if that
   is wanted. All leave out the keys that `_seen.py` finds hidden.
4. `_tile_lists.py` lists the tiles of keys that the masks keep.
5. `_prefill.py` attends, for INT4 a chunk of queries at a time after `_corrections.py`.
6. `_split_k.py` combines what the programs of step 2 or 5 found, if they shared a tile's keys.
"""

from __future__ import annotations

import math

import torch

from tritonark.backends._gpus import Gpu
from tritonark.common._sizes import ceil_div, largest, power_of_two, round_up, smallest
from tritonark.kernels._buffers import Buffer
from tritonark.kernels._calls import AttentionCall, head_dim
from tritonark.kernels._plan import Plan
from tritonark.kernels._space import Settings
from tritonark.kernels.gpu._config import is_like_hopper
from tritonark.kernels.gpu._launch import Variant
from tritonark.kernels.gpu._tiles import describable, is_readable, padded_width, readable
from tritonark.kernels.gpu.attention._config import (
    WIDE_ABOVE,
    AttentionConfig,
    Shape,
    decode_config,
    may_split,
    prefill_config,
    prefill_splits,
    slice_channels,
)
from tritonark.kernels.gpu.attention._corrections import chunk_queries, correct_chunk, new_corrections
from tritonark.kernels.gpu.attention._decode import decode_rows, launch_decode
from tritonark.kernels.gpu.attention._int4_check import is_trusted
from tritonark.kernels.gpu.attention._int8_values import quantize_values
from tritonark.kernels.gpu.attention._masks import ANY_MASK, KEY_MASK, NO_MASK, READABLE_MASK, blocks_of
from tritonark.kernels.gpu.attention._offsets import check_offsets
from tritonark.kernels.gpu.attention._prefill import Arguments, prefill
from tritonark.kernels.gpu.attention._prepacked import key_scales, transposed_keys
from tritonark.kernels.gpu.attention._problem import (
    DECODE_QUERIES,
    MOST_ROWS,
    Rows,
    Sequences,
    Tiling,
    rows_of,
    sequences_of,
    tiling_of,
)
from tritonark.kernels.gpu.attention._quantize import quantize
from tritonark.kernels.gpu.attention._scores import ABSENT, LOG2_E, Meta, Operands, Sinks
from tritonark.kernels.gpu.attention._seen import is_masked, seen_keys
from tritonark.kernels.gpu.attention._smoothing import measure_statistics
from tritonark.kernels.gpu.attention._softcap import cap_of
from tritonark.kernels.gpu.attention._split_k import Parts, combine_splits, new_parts
from tritonark.kernels.gpu.attention._tile_lists import list_tiles
from tritonark.kernels.gpu.attention._unpack import unpacked
from tritonark.kernels.gpu.attention._values import narrow_values

_LEAST_DEPTH = 32  # of a product of integers


def launch_attention(plan: Plan, call: AttentionCall, settings: Settings, out: Buffer, lse: Buffer, gpu: Gpu) -> None:
    sequences = sequences_of(plan, call)
    if (longest := largest(sequences.max_queries, sequences.max_keys)) > MOST_ROWS:
        raise ValueError(f"a sequence has {longest} rows; on a GPU it may have at most {MOST_ROWS}")
    dim, written = out.shape[3], out
    if not is_readable(out, gpu):
        written = plan.empty(*out.shape[:3], padded_width(dim, out.itemsize, gpu), dtype=out.dtype)
    results, width = (rows_of(written), rows_of(lse)), _padded(call.q)
    call = call._replace(q=readable(plan, call.q, gpu), k=readable(plan, call.k, gpu), v=readable(plan, call.v, gpu))
    if sequences.packed:
        sequences = check_offsets(plan, call, sequences, *results, gpu)
    operands = _operands(plan, call, sequences, gpu)
    if sequences.total and sequences.max_queries:
        if sequences.packed or sequences.max_queries <= DECODE_QUERIES.value:
            _decode(plan, call, sequences, operands, width, settings, *results, gpu)
        if sequences.max_queries > DECODE_QUERIES.value:
            _prefill(plan, call, sequences, operands, width, settings, *results, gpu)
    if written is not out:
        plan.in_torch(torch.Tensor.copy_, out, written.narrow(3, 0, dim))


def _operands(plan: Plan, call: AttentionCall, sequences: Sequences, gpu: Gpu) -> Operands:
    q, k, v = rows_of(call.q), rows_of(call.k), rows_of(call.v)
    q_scales = k_scales = mask = v
    if call.q_scale is not None and call.k_scale is not None:
        q_scales, k_scales = (
            rows_of(call.q_scale),
            key_scales(plan, call.k, call.k_scale, call.block_size, sequences, gpu),
        )
    if call.mask is not None:
        whole = call.mask.expand(*call.q.shape[:3], call.k.shape[2])
        mask = rows_of(whole.view(torch.uint8) if whole.dtype == torch.bool else whole)
    return Operands(
        *(q, k, v, q_scales, min(call.block_size, MOST_ROWS), k_scales, mask, v, call.v, call.v, call.scale),
        cap=ABSENT if call.softcap is None else cap_of(call.softcap * (1 if _is_additive(call) else LOG2_E.value)),
        sinks=ABSENT if call.sinks is None else Sinks(call.sinks, call.sinks.strides[0]),
        blocks=ABSENT if call.block_mask is None else blocks_of(call),
    )


def _is_additive(call: AttentionCall) -> bool:
    return call.mask is not None and call.mask.dtype != torch.bool


def _mask_mode(call: AttentionCall, sequences: Sequences, mask: Rows, across_heads: bool, gpu: Gpu) -> int:
    if call.mask is None:
        mode = NO_MASK
    elif (not mask.row_stride or sequences.max_queries == 1) and not (across_heads and mask.head_stride):
        mode = KEY_MASK
    else:
        cuts_keys = sequences.bottom_right and sequences.max_keys - sequences.max_queries > sequences.left
        mode = READABLE_MASK if is_readable(mask.data, gpu) and not cuts_keys else ANY_MASK
    return int(mode.value)


def _is_wide(call: AttentionCall) -> bool:
    return head_dim(call.q) > WIDE_ABOVE


def _padded(q: Buffer) -> int:
    """The elements of a row that the dots take."""
    width, dim = q.shape[3], head_dim(q)
    return power_of_two(width, _LEAST_DEPTH) if dim <= WIDE_ABOVE else round_up(dim, 2 * _LEAST_DEPTH) * width // dim


def _dots(width: int, config: AttentionConfig) -> tuple[int, int, int]:
    """`Meta`'s width, pieces and tail."""
    if config.depth:
        piece = math.gcd(width, config.depth)
        return piece, width // piece, 0
    main = power_of_two(width + 1) // 2
    return main, 1, power_of_two(width - main) * (width > main)


def _channels(call: AttentionCall, dtype: torch.dtype, gpu: Gpu) -> int:
    """Of a slice of V, once that is in `dtype`."""
    return slice_channels(call.v.shape[3], dtype, gpu)


def _shape(call: AttentionCall, operands: Operands, width: int, mask: int, gpu: Gpu) -> Shape:
    k, v = operands.k.data, operands.v.data
    value_dim = _channels(call, v.dtype, gpu)
    return Shape(
        key_bytes=width * (2 if k.dtype == torch.uint8 else k.itemsize),
        value_bytes=value_dim * v.itemsize,
        value_dim=value_dim,
        out_bytes=value_dim * call.v.itemsize,
        float32=torch.float32 in (k.dtype, v.dtype),
        masked=call.mask is not None,
        mask_bytes=operands.mask.data.itemsize if mask >= ANY_MASK.value else 0,
        wide=_is_wide(call),
        int8_pv=v.dtype == torch.int8,
        corrected=call.bits == 4,
        block=None if call.block_mask is None else (call.block_queries, call.block_keys),
    )


def _meta(call: AttentionCall, operands: Operands, width: int, mask: int, config: AttentionConfig, gpu: Gpu) -> Meta:
    """`operands` tell what was quantized and narrowed."""
    q, k, v = operands[:3]
    smoothed, nibbles, fp8 = bool(q.padded), q.data.dtype == torch.uint8, v.data.dtype == torch.float8_e4m3fn
    step, value_dim = min(config.step, config.block_n), _channels(call, v.data.dtype, gpu)
    corrected = smoothed and call.bits == 4
    additive, capped, int8_pv = _is_additive(call), call.softcap is not None, v.data.dtype == torch.int8
    has_inner_tiles = mask <= KEY_MASK.value and not additive
    fixed_max = bool(config.fixed_max) and has_inner_tiles and not (fp8 and (capped or corrected))
    return Meta(
        config.block_m,
        step,
        config.block_n // step,
        *_dots(width, config),
        value_dim=value_dim,
        slices=ceil_div(call.v.shape[3], value_dim),
        scaled=not q.data.dtype.is_floating_point,
        nibbles=nibbles,
        unpacks=nibbles,
        smoothed=smoothed,
        corrected=corrected,
        chunk=chunk_queries(k) if corrected else 0,
        fp8=fp8,
        int8_pv=int8_pv,
        capped=capped,
        sinks=call.sinks is not None,
        blocks=call.block_mask is not None,
        listed=call.block_mask is not None or mask == KEY_MASK.value,
        mask=mask,
        additive=additive,
        described=bool(config.descriptors) and describable(largest(q.data.shape[2], k.data.shape[2]), 0, gpu),
        keys_transposed=bool(k.channel_stride != 1),
        values_transposed=fp8 or (int8_pv and not gpu.intel),
        nvidia=gpu.nvidia,
        fixed_max=fixed_max,
        pipelined=fixed_max
        and step == config.block_n
        and is_like_hopper(gpu)
        and value_dim <= 128
        and not _is_wide(call),
        sums_once=fixed_max and gpu.intel,
        may_split=may_split(gpu),
        narrow=v.data.dtype == torch.float16 or int8_pv,
    )


def _decode(
    plan: Plan,
    call: AttentionCall,
    sequences: Sequences,
    operands: Operands,
    width: int,
    settings: Settings,
    out: Rows,
    lse: Rows,
    gpu: Gpu,
) -> None:
    mask = _mask_mode(call, sequences, operands.mask, True, gpu)
    config = decode_config(_shape(call, operands, width, mask, gpu), decode_rows(sequences), settings, gpu)
    launch_decode(plan, sequences, operands, _meta(call, operands, width, mask, config, gpu), config, out, lse, gpu)


def _value_dtype(call: AttentionCall, sequences: Sequences, settings: Settings) -> torch.dtype:
    """Rounding V to bfloat16 costs less than quantizing Q and K does, but it must not spoil an exact result."""
    if call.fp8 or call.int8_pv:
        return torch.float8_e4m3fn if call.fp8 else torch.int8
    quantized = call.bits or call.q_scale is not None
    narrows = call.v.dtype == torch.float32 and quantized and sequences.max_keys > 1 and settings.get("bfloat16_pv", 1)
    return torch.bfloat16 if narrows else call.v.dtype


def _parts(plan: Plan, sequences: Sequences, meta: Meta, settings: Settings, lse: Rows, gpu: Gpu) -> tuple[Parts, int]:
    """Prefill's parts, and the keys of each split, which are whole tiles."""
    keys = smallest(sequences.max_keys, sequences.left + sequences.right + sequences.max_queries)
    tiles = sequences.total * sequences.kv_heads * sequences.group * ceil_div(sequences.max_queries, meta.block_m)
    splits = prefill_splits(tiles * meta.slices, keys, settings, gpu)
    if splits == 1:
        return Parts(lse.data, lse.data, lse.data, 0, 1), sequences.max_keys
    parts = new_parts(plan, sequences, sequences.group * sequences.max_queries, splits, meta)
    return parts, round_up(ceil_div(keys, splits), meta.block_n * meta.steps)


def _takes_nibbles(call: AttentionCall, settings: Settings, gpu: Gpu) -> bool:
    """Whether prefill is to try the 4-bit matrix instruction. An int8 P.V's dots would be renamed too."""
    return gpu.int4_mma and bool(settings.get("int4_mma", 1)) and not call.int8_pv


def _prefill_kernel(
    plan: Plan, arguments: Arguments, width: int, meta: Meta, config: AttentionConfig, takes_nibbles: bool, gpu: Gpu
) -> tuple[Variant, Arguments]:
    """Nibbles go to the matrix units as they are, if that is possible and proves right. Else they are unpacked."""
    meta = meta._replace(unpacks=False)
    if meta.nibbles and takes_nibbles:
        kernel = prefill.on(gpu, meta, config.options._replace(int4_mma=True))
        if is_trusted(plan, kernel, arguments, meta):
            return kernel, arguments
    if meta.nibbles:
        width, pieces, tail = _dots(2 * width, config)
        meta = meta._replace(nibbles=False, width=width, pieces=pieces, tail=tail)
        arguments = arguments._replace(operands=unpacked(plan, arguments.operands, gpu))
    return prefill.on(gpu, meta, config.options), arguments


def _with_values(
    plan: Plan, call: AttentionCall, sequences: Sequences, operands: Operands, seen: Rows, dtype: torch.dtype, gpu: Gpu
) -> Operands:
    """With V in `dtype`."""
    if dtype == call.v.dtype:
        return operands
    if dtype == torch.int8:
        v, scales = quantize_values(plan, call, sequences, seen, _channels(call, dtype, gpu), gpu)
        return operands._replace(v=v, value_scales=scales)
    v, peaks = narrow_values(plan, call, sequences, seen, dtype, _channels(call, dtype, gpu), gpu)
    return operands._replace(v=v, value_peaks=peaks)


def _with_lists(plan: Plan, arguments: Arguments, meta: Meta, gpu: Gpu) -> tuple[Arguments, Meta]:
    """A mask that is the same for every key may be far smaller than its lists, so it skips nothing."""
    operands = arguments.operands
    mode = meta.mask if meta.mask <= KEY_MASK.value or operands.mask.channel_stride else NO_MASK.value
    if mode == NO_MASK.value and not meta.blocks:
        return arguments, meta
    tile = meta.block_m, meta.block_n * meta.steps
    lists = list_tiles(plan, arguments.sequences, operands.mask, mode, operands.blocks, tile, gpu)
    return arguments._replace(lists=lists), meta._replace(listed=True)


def _prefill(
    plan: Plan,
    call: AttentionCall,
    sequences: Sequences,
    operands: Operands,
    width: int,
    settings: Settings,
    out: Rows,
    lse: Rows,
    gpu: Gpu,
) -> None:
    measures, takes_nibbles = call.bits or call.fp8 or call.int8_pv, _takes_nibbles(call, settings, gpu)
    seen = seen_keys(plan, call, sequences, gpu) if is_masked(call) and measures else operands.v
    operands = _with_values(plan, call, sequences, operands, seen, _value_dtype(call, sequences, settings), gpu)
    if call.bits:
        dim = max(width, _LEAST_DEPTH * 8 // call.bits)
        statistics = measure_statistics(plan, call, sequences, operands.q, operands.k, seen, power_of_two(dim), gpu)
        packs = call.bits == 4 and takes_nibbles
        q, k, q_scales, k_scales, means = quantize(plan, call, sequences, statistics, dim, packs, gpu)
        operands = operands._replace(q=q, k=k, q_scales=q_scales, k_scales=k_scales, exact_keys=statistics.exact_keys)
        width = dim // 2 if packs else dim
    elif gpu.intel and call.q_scale is not None:
        operands = operands._replace(k=transposed_keys(plan, call.k, width, sequences))
    if call.bits == 4:
        operands = operands._replace(corrections=new_corrections(plan, call, sequences, chunk_queries(operands.k)))

    mask = _mask_mode(call, sequences, operands.mask, False, gpu)
    config = prefill_config(_shape(call, operands, width, mask, gpu), settings, gpu)
    meta = _meta(call, operands, width, mask, config, gpu)
    parts, split_keys = _parts(plan, sequences, meta, settings, lse, gpu)
    arguments = Arguments(sequences, operands, 0, Tiling(0, 0), out, lse, parts, split_keys)
    arguments, meta = _with_lists(plan, arguments, meta, gpu)
    kernel, arguments = _prefill_kernel(plan, arguments, width, meta, config, takes_nibbles, gpu)
    chunk = meta.chunk or sequences.max_queries
    for index in range(ceil_div(sequences.max_queries, chunk)):
        first = index * chunk
        if meta.corrected:
            correct_chunk(plan, call, sequences, means, first, chunk, operands.corrections, gpu)
        longest = sequences.max_queries if sequences.packed else smallest(chunk, sequences.max_queries - first)
        tiling = tiling_of(sequences, call.q.shape[2], longest, config.block_m)
        programs = call.q.shape[1] * tiling.total * parts.splits * meta.slices
        kernel.launch(plan, programs, *arguments._replace(first_query=first, tiling=tiling))
    if parts.splits > 1:
        combine_splits(plan, sequences, parts, operands.sinks, out, lse, meta, gpu, prefilled=True)
