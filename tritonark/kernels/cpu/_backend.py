"""The CPU backend's side of each op: picks tiles and a kernel variant, and launches."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from tritonark.backends._isa import Isa
from tritonark.kernels._calls import AttentionCall, AttentionRun, LinearRun, MoeCall, MoeRun
from tritonark.kernels.cpu._config import ATTENTION_SETTINGS, AttentionConfig, check_settings
from tritonark.kernels.cpu._products import BFLOATS, FLOATS, integer_encoding
from tritonark.kernels.cpu._rows import NO_ROWS
from tritonark.kernels.cpu._space import CpuSpace
from tritonark.kernels.cpu.attention._block_quantize import launch_convert, launch_quantize_blocks
from tritonark.kernels.cpu.attention._decode import bind_decode, launch_decode
from tritonark.kernels.cpu.attention._layout import Exact, Meta
from tritonark.kernels.cpu.attention._prefill import launch_prefill
from tritonark.kernels.cpu.attention._problem import DECODE_QUERIES, NO_INDICES, Problem, problem_of
from tritonark.kernels.cpu.attention._quantize import quantize_problem
from tritonark.kernels.cpu.attention._smoothing import Statistics, measure_statistics
from tritonark.kernels.cpu.linear._experts import bind_moe
from tritonark.kernels.cpu.linear._steps import bind_linear
from tritonark.weights._panels import LAYOUT, Panels

_NOTHING_EXACT = Exact(NO_ROWS, 0, Statistics(NO_ROWS, NO_ROWS, NO_INDICES))
_INTEGER_BITS = {torch.int8: 8, torch.uint8: 4}


class CpuKernels:
    """The kernels at one instruction-set level."""

    layout = LAYOUT
    fp8 = False
    waits = True

    def __init__(self, isa: Isa) -> None:
        self._isa = isa
        self.space = CpuSpace(isa)

    def attention(self, call: AttentionCall, settings: Mapping[str, int], out: torch.Tensor, lse: torch.Tensor) -> None:
        check_settings(settings, ATTENTION_SETTINGS)
        if not lse.numel():
            return
        problem = problem_of(call, out, lse)
        lengths = [call.max_queries] if call.offsets is None else call.offsets[0].diff().tolist()
        few = max((length for length in lengths if length <= DECODE_QUERIES.value), default=0)
        if few:
            launch_decode(problem, few, self._isa)
        if call.max_queries > DECODE_QUERIES.value:
            self._prefill(call, problem, AttentionConfig.for_call(call, settings))

    def bind_attention(
        self, call: AttentionCall, settings: Mapping[str, int], out: torch.Tensor, lse: torch.Tensor
    ) -> AttentionRun | None:
        dense = call.offsets is None and call.q_scale is None and all(x.stride(3) == 1 for x in call[:3])
        if dense and lse.numel() and call.max_queries <= DECODE_QUERIES.value:
            apart = call._replace(q=call.q.detach(), k=call.k.detach(), v=call.v.detach())
            return bind_decode(problem_of(apart, out, lse), self._isa)
        return None

    def _prefill(self, call: AttentionCall, problem: Problem, config: AttentionConfig) -> None:
        exact = _NOTHING_EXACT
        if call.bits:
            statistics = measure_statistics(problem, call.bits, call.smooth_k, self._isa)
            if call.bits == 4:
                exact = Exact(problem.k, problem.dim, statistics)
            problem = quantize_problem(problem, statistics, call.bits, self._isa)
        launch_prefill(problem, exact, self._meta(call, config), config.block_m, config.block_n, self._isa)

    def _meta(self, call: AttentionCall, config: AttentionConfig) -> Meta:
        isa = self._isa
        bits = call.bits or _INTEGER_BITS.get(call.q.dtype, 0)
        # Rounding V to bfloat16 costs less than quantizing Q and K does, but it must not spoil an exact result.
        loses_little = call.v.dtype == torch.bfloat16 or (bits != 0 and call.max_keys > 1)
        floats = (BFLOATS if isa.bf16 and config.bfloat16_pv and loses_little else FLOATS).value
        return Meta(
            lanes=isa.lanes,
            amx=isa.amx,
            qk=integer_encoding(bits, isa) if bits else floats,
            pv=floats,
            short_pv=isa.vnni and not isa.bf16 and bits != 0 and config.bfloat16_pv != 0,
            scaled=bits != 0,
            smoothed=call.bits != 0,
            corrected=call.bits == 4,
            masked=call.mask is not None,
        )

    def quantize_blocks(self, x: torch.Tensor, block_size: int, integers: torch.Tensor, scales: torch.Tensor) -> None:
        launch_quantize_blocks(x, integers, scales, block_size, self._isa)

    def convert_nibbles(self, source: torch.Tensor, target: torch.Tensor) -> None:
        launch_convert(source, target, self._isa)

    def bind_linear(self, x: torch.Tensor, weight: Panels, rounds: bool, settings: Mapping[str, int]) -> LinearRun:
        return bind_linear(x, weight, rounds, settings, self._isa)

    def bind_moe(self, call: MoeCall, settings: Mapping[str, int]) -> MoeRun:
        return bind_moe(call, settings, self._isa)
