"""The steps of an attention call.

1. `_decode.py` serves the sequences with few queries, unquantized. The rest is for the others.
2. `_smoothing.py` and `_quantize.py` make integers of Q and K, unless the problem is too small to repay that.
   `_int8_pv.py` does the same for V, on request.
3. `_prefill.py` attends.
"""

from __future__ import annotations

import torch

from tritonark.backends._isa import Isa
from tritonark.kernels._buffers import Buffer
from tritonark.kernels._calls import DECODE_QUERIES, AttentionCall
from tritonark.kernels._plan import Plan
from tritonark.kernels._space import Settings
from tritonark.kernels.cpu._config import AttentionConfig, is_small
from tritonark.kernels.cpu._products import BFLOATS, FLOATS, integer_encoding
from tritonark.kernels.cpu._rows import NO_ROWS
from tritonark.kernels.cpu.attention._decode import launch_decode
from tritonark.kernels.cpu.attention._extras import NO_EXTRAS
from tritonark.kernels.cpu.attention._int8_pv import quantize_values
from tritonark.kernels.cpu.attention._int16_pv import is_int16_faster
from tritonark.kernels.cpu.attention._layout import Exact, Meta
from tritonark.kernels.cpu.attention._prefill import launch_prefill
from tritonark.kernels.cpu.attention._problem import NO_INDICES, Problem, problem_of
from tritonark.kernels.cpu.attention._quantize import quantize_problem
from tritonark.kernels.cpu.attention._smoothing import Statistics, measure_statistics

_NOTHING_EXACT = Exact(NO_ROWS, 0, Statistics(NO_ROWS, NO_ROWS, NO_INDICES))
_INTEGER_BITS = {torch.int8: 8, torch.uint8: 4}
_WIDEST_PLAIN_HEAD = 256


def launch_attention(plan: Plan, call: AttentionCall, settings: Settings, out: Buffer, lse: Buffer, isa: Isa) -> None:
    problem = problem_of(plan, call, out, lse)
    if call.max_queries <= DECODE_QUERIES:
        if call.max_queries:
            launch_decode(plan, problem, call.max_queries, isa)
        return
    if call.decode_queries:
        launch_decode(plan, problem, call.decode_queries, isa)

    if (call.bits or call.int8_pv) and call.offsets is None and is_small(call.max_queries, call.max_keys, isa):
        call = call._replace(bits=0, int8_pv=False)
    exact = _NOTHING_EXACT
    if call.bits:
        statistics = measure_statistics(plan, problem, call.bits, call.smooth_k, isa)
        if call.bits == 4:
            exact = Exact(problem.k, problem.dim, statistics)
        problem = quantize_problem(plan, problem, statistics, call.bits, isa)
    if call.int8_pv:
        problem = quantize_values(plan, problem, isa)
    config = AttentionConfig.for_call(call, settings, isa)
    launch_prefill(plan, problem, exact, _meta(call, problem, config, isa), config.block_m, config.block_n, isa)


def _meta(call: AttentionCall, problem: Problem, config: AttentionConfig, isa: Isa) -> Meta:
    bits = call.bits or _INTEGER_BITS.get(call.q.dtype, 0)
    # Rounding V to bfloat16 costs less than quantizing Q and K does, but it must not spoil an exact result.
    narrows = isa.bf16 and config.bfloat16_pv and (call.v.dtype == torch.bfloat16 or (bits and call.max_keys > 1))
    floats = (BFLOATS if narrows else FLOATS).value
    return Meta(
        lanes=isa.lanes,
        amx=isa.amx,
        qk=integer_encoding(bits, isa, problem.dim) if bits else floats,
        pv=integer_encoding(8, isa) if call.int8_pv else floats,
        short_pv=is_int16_faster(isa) and bits != 0 and config.bfloat16_pv != 0 and not call.int8_pv,
        scaled=bits != 0,
        smoothed=call.bits != 0,
        corrected=call.bits == 4,
        masked=call.mask is not None,
        int8_pv=call.int8_pv,
        extended=problem.extras is not NO_EXTRAS or max(problem.dim, problem.value_dim) > _WIDEST_PLAIN_HEAD,
    )
