"""Binds decoder layers' plan to one batch and its caches.

A `Binding` has memory of its own for all that changes from token to token. So it serves until a cache grows, and an
NVIDIA GPU can replay it as a graph.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tritonark.attention._cache import KVDtype, _Stored
from tritonark.autotune._strict import kernels_for
from tritonark.backends._first_use import delaying_forks, freed_in_children
from tritonark.backends._gpus import is_capturing
from tritonark.common._formulas import Formulas
from tritonark.common._sizes import round_up, smallest
from tritonark.kernels._buffers import Buffer, dense_strides
from tritonark.kernels._calls import DECODE_QUERIES, KEYS_STEP
from tritonark.kernels._decoder import Norm
from tritonark.kernels._interface import Kernels
from tritonark.kernels._plan import Plan
from tritonark.models.decoder._layer import Layer
from tritonark.models.decoder._steps import Batch, Place, Steps, Tables
from tritonark.models.decoder._store import PAGE, Store
from tritonark.models.decoder._watch import FIRST_MEMORY, Watch
from tritonark.plans._run import Bound, Sized

Angles = tuple[torch.Tensor, torch.Tensor]  # cosines and sines, each [batch or 1, token, angle]

_RUNS_BEFORE_A_GRAPH = 2
_capturing = freed_in_children(threading.Lock())


class Kind(NamedTuple):
    """All that a plan is bound for."""

    kernels: Kernels
    threads: int
    dtype: torch.dtype
    angles: tuple[int, ...]  # for each layer, the first that has its angles
    angle_forms: tuple[tuple[int, torch.dtype, int], ...]  # of those: the layer, the dtype and the width
    kv_dtypes: tuple[KVDtype, ...]  # each layer's; none without a cache
    is_first: bool
    is_paged: bool
    is_decoding: bool
    is_masked: bool
    qk_bits: int


def kind_of(hidden: torch.Tensor, angles: Sequence[Angles], stores: Sequence[Store], masked: bool, bits: int) -> Kind:
    tokens, is_first, ids = hidden.shape[1], not (stores and stores[0].length), [*map(id, angles)]
    is_paged = bool(stores) and (not is_first or (tokens <= DECODE_QUERIES and stores[0].kv_dtype is None))
    firsts = tuple(map(ids.index, ids))
    return Kind(
        kernels_for(hidden.device),
        torch.get_num_threads(),
        hidden.dtype,
        firsts,
        tuple((index, angles[index][0].dtype, angles[index][0].shape[2]) for index in dict.fromkeys(firsts)),
        tuple([store.kv_dtype for store in stores]),
        is_first,
        is_paged,
        is_decoding=tokens == 1,
        is_masked=masked,
        qk_bits=0 if is_paged else bits,
    )


class Stack:
    """Consecutive layers, and the plans that were bound for them."""

    def __init__(self, layers: Sequence[Layer], last_norm: Norm | None, doubles_angles: bool, watch: Watch) -> None:
        self.layers, self.last_norm, self.doubles_angles, self.watch = layers, last_norm, doubles_angles, watch
        shapes = [(layer.attention.window, layer.attention.kv_heads) for layer in layers]
        self.leaders = [shapes.index(shape) for shape in shapes]  # the first layer whose cache has the same shape
        self._plans: dict[Kind, list[Bound]] = {}

    def sized(self, kind: Kind, sizes: list[int], hidden: torch.Tensor, bind: Callable[[], Bound]) -> Sized:
        for bound in self._plans.get(kind, ()):
            if sized := bound.sized(sizes, hidden, [hidden]):
                return sized
        with delaying_forks:
            self._plans.setdefault(kind, []).append(bind())
        return self.sized(kind, sizes, hidden, bind)

    def check(self, kind: Kind, hidden: torch.Tensor, stores: Sequence[Store]) -> None:
        """A caller's embeddings, or a hook before the layers, could give anything."""
        width, dim = self.layers[0].attention.output.weight.format.outputs, self.layers[0].attention.dim
        fits_cache = not stores or (stores[0].batch, stores[0].pages.dtype) == (len(hidden), hidden.dtype)
        if hidden.shape[2] != width or hidden.device != self.watch.device or not fits_cache:
            raise ValueError(
                f"the hidden states are {hidden.dtype} {list(hidden.shape)} on {hidden.device}; they must have "
                f"{width} channels, lie on {self.watch.device}, and match any cache"
            )
        if any(angles >> self.doubles_angles > dim // 2 for _, _, angles in kind.angle_forms):
            raise ValueError(f"the rotary embedding has more angles than a head of {dim} channels can take")


class _Sizes(NamedTuple):
    """As symbols."""

    batch: int
    tokens: int
    keys: int


class _Cursor(NamedTuple):
    """Those tensors of one `Tables` that change with each token."""

    leader: int
    seqlens: torch.Tensor
    slots: torch.Tensor
    first_slots: torch.Tensor  # those of tokens in the cache's first rows
    mask: torch.Tensor | None


class Binding:
    def __init__(self, stack: Stack, kind: Kind, hidden: torch.Tensor, stores: Sequence[Store]) -> None:
        stack.check(kind, hidden, stores)
        (batch, tokens, width), past = hidden.shape, stores[0].length if stores else 0
        numbers = [batch, tokens, round_up(past + tokens, KEYS_STEP), *(store.capacity for store in stores)]
        formulas = Formulas(numbers)
        symbols = [*map(formulas.given, range(len(numbers)))]
        sizes, capacities = _Sizes(*symbols[:3]), symbols[3:]

        self._hidden, self._runs = hidden.new_empty(hidden.shape), 0
        self._first_memory, self._tensors = FIRST_MEMORY + len(stack.watch.addresses), list[torch.Tensor]()
        self._angles: dict[int, list[torch.Tensor]] = {}
        self._cursors: list[_Cursor] = []
        self._graph: tuple[torch.cuda.CUDAGraph, torch.Tensor] | None = None
        self._real = hidden.new_empty(batch, tokens, dtype=torch.bool) if kind.is_masked and kind.is_first else None

        real = None if self._real is None else self._buffer(self._real, sizes.batch, sizes.tokens)
        angles = {form[0]: self._angle_buffers(*form, sizes, stack.doubles_angles) for form in kind.angle_forms}
        leaders = dict.fromkeys(stack.leaders if stores else ())
        tables = {index: self._tables(stores[index], index, kind, sizes, capacities[index]) for index in leaders}
        places = [
            Place(
                *angles[own],
                self._stored(stores[index], sizes, capacities[leader]) if stores else None,
                tables.get(leader),
            )
            for index, (own, leader) in enumerate(zip(kind.angles, stack.leaders, strict=True))
        ]

        def bind() -> Bound:
            memories, shape = (1, self._first_memory + len(self._tensors)), (sizes.batch * sizes.tokens, width)
            given, out = (Buffer(memory, hidden.dtype, shape, (width, 1)) for memory in memories)
            plan, count = Plan(formulas, out.memory + 1), 1 if kind.is_decoding else sizes.tokens
            described = Batch(sizes.batch, count, kind.is_first, kind.is_paged, real, kind.qk_bits)
            Steps(plan, kind.kernels, described, given).add(stack.layers, places, stack.last_norm, out)
            return Bound(plan, list)

        self._sized = stack.sized(kind, numbers, self._hidden, bind)
        self._addresses = [0, self._hidden.data_ptr(), *stack.watch.addresses, *(x.data_ptr() for x in self._tensors)]

    def _buffer(self, x: torch.Tensor, *shape: int, strides: tuple[int, ...] = ()) -> Buffer:
        """Makes it the plan's next memory."""
        self._tensors.append(x)
        return Buffer(self._first_memory + len(self._tensors) - 1, x.dtype, shape, strides or dense_strides(shape))

    def _angle_buffers(
        self, layer: int, dtype: torch.dtype, width: int, sizes: _Sizes, doubled: bool
    ) -> tuple[Buffer, Buffer]:
        own = self._angles[layer] = [
            self._hidden.new_empty(*self._hidden.shape[:2], width, dtype=dtype) for _ in range(2)
        ]
        cos, sin = (self._buffer(x, sizes.batch * sizes.tokens, width).narrow(1, 0, width >> doubled) for x in own)
        return cos, sin

    def _tables(self, store: Store, index: int, kind: Kind, sizes: _Sizes, capacity: int) -> Tables:
        tokens, like = self._hidden.shape[1], self._hidden
        slots, seqlens = store.slots(store.first, store.first + tokens), like.new_empty(store.batch, dtype=torch.int32)
        mask = like.new_zeros(store.batch, store.capacity, dtype=torch.bool) if kind.is_masked else None
        self._cursors.append(_Cursor(index, seqlens, slots, slots.clone(), mask))
        starts = torch.arange(store.batch + 1, dtype=torch.int32, device=like.device) * tokens
        return Tables(
            self._buffer(store.table(), sizes.batch, capacity // PAGE),
            self._buffer(seqlens, sizes.batch),
            None if kind.is_decoding else self._buffer(starts, sizes.batch + 1),
            self._buffer(slots, sizes.batch * sizes.tokens),
            None if mask is None else self._buffer(mask, sizes.batch, capacity),
            sizes.keys if store.window is None else smallest(sizes.keys, store.window + sizes.tokens),
        )

    def _stored(self, store: Store, sizes: _Sizes, capacity: int) -> _Stored:
        def pages(x: torch.Tensor) -> Buffer:
            count, width = ((sizes.batch - 1) * x.shape[2] + 1) * (capacity // PAGE), x.shape[3:].numel()
            return self._buffer(x, count, *x.shape[1:], strides=(PAGE * width, width, capacity * width, 1)[: x.ndim])

        own: Any = store.pages._stored
        mean = None if own.k_mean is None else self._buffer(own.k_mean, *own.k_mean.shape)
        return _Stored._make([*(None if x is None else pages(x) for x in own[:4]), mean, own.k_bits, own.v_bits])

    def __call__(
        self,
        hidden: torch.Tensor,
        angles: Sequence[Angles],
        stores: Sequence[Store],
        mask: Any,
        weights: list[torch.Tensor],
    ) -> torch.Tensor:
        self._hidden.copy_(hidden)
        for layer, (cos, sin) in self._angles.items():
            cos.copy_(angles[layer][0])
            sin.copy_(angles[layer][1])
        if self._real is not None:
            self._real.copy_(mask)
        for cursor in self._cursors:
            store = stores[cursor.leader]
            held = store.length - store.first
            cursor.seqlens.fill_(held + hidden.shape[1])
            torch.add(cursor.first_slots, held, out=cursor.slots)
            if cursor.mask is not None:
                cursor.mask[:, : held + hidden.shape[1]] = mask[:, store.first :]

        def launch() -> torch.Tensor:
            return self._sized.run([self._hidden, *weights, *self._tensors], self._addresses.copy())[0]

        self._runs += 1
        if not hidden.is_cuda or self._runs <= _RUNS_BEFORE_A_GRAPH or is_capturing(hidden.device):
            return launch()
        with torch.cuda.device(hidden.device):
            graph, out = self._graph = self._graph or _captured(launch)
            graph.replay()
        return out.clone()


def _captured(launch: Callable[[], torch.Tensor]) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
    """`torch.cuda.graph` would also wait for the GPU and empty the allocator, which takes as long as many steps."""
    graph = torch.cuda.CUDAGraph()
    with _capturing, torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            out = launch()
        finally:
            graph.capture_end()
    return graph, out
