"""Runs consecutive decoder layers as one plan.

A `Run` binds a plan for each kind of call. A `Binding` is that plan at one batch's sizes, with memory of its own for all
that changes from token to token. It serves a cache until that grows, so an NVIDIA GPU can replay it as a graph.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from tritonark.attention._cache import _Stored, bits_of
from tritonark.autotune._strict import kernels_for
from tritonark.backends._first_use import delaying_forks, freed_in_children
from tritonark.backends._gpus import is_capturing
from tritonark.common._formulas import Formulas
from tritonark.common._sizes import round_up, smallest
from tritonark.kernels._buffers import Buffer, dense_strides
from tritonark.kernels._calls import DECODE_QUERIES
from tritonark.kernels._decoder import Norm
from tritonark.kernels._interface import Kernels
from tritonark.kernels._plan import Plan
from tritonark.models.decoder._layer import Layer
from tritonark.models.decoder._steps import Batch, Place, Steps, Tables
from tritonark.models.decoder._store import PAGE, Store
from tritonark.models.decoder._watch import FIRST_MEMORY, Watch
from tritonark.plans._run import Bound, Sized

Angles = tuple[torch.Tensor, torch.Tensor]  # cosines and sines, each [batch or 1, token, angle]

_KEYS_STEP = 256
_RUNS_BEFORE_A_GRAPH = 2
_capturing = freed_in_children(threading.Lock())


class Kind(NamedTuple):
    """All that a run's plan is bound for."""

    kernels: Kernels
    threads: int
    dtype: torch.dtype
    angles: tuple[int, ...]  # each layer's, among the different ones
    angle_forms: tuple[tuple[torch.dtype, int], ...]
    kv_bits: tuple[tuple[int, int], ...] | None  # each layer's; None without a cache
    is_first: bool
    is_paged: bool
    is_decoding: bool
    is_masked: bool
    qk_bits: int


class Run:
    def __init__(self, layers: Sequence[Layer], last_norm: Norm | None, doubles_angles: bool, watch: Watch) -> None:
        self.layers, self.last_norm, self.doubles_angles, self.watch = layers, last_norm, doubles_angles, watch
        shapes = [(layer.attention.window, layer.attention.kv_heads) for layer in layers]
        self.leaders = [shapes.index(shape) for shape in shapes]  # the first layer whose cache has the same shape
        self.plans: dict[Kind, list[Bound]] = {}

    def __call__(
        self,
        hidden: torch.Tensor,
        angles: Sequence[Angles],
        stores: Sequence[Store] | None,
        mask: torch.Tensor | None,
        qk_bits: int,
        weights: list[torch.Tensor],
    ) -> torch.Tensor:
        """From and to [batch, token, channel]. `mask` is [batch, every position], and `weights` are the watch's."""
        (batch, tokens, _), past = hidden.shape, stores[0].length if stores else 0
        if stores and not past:
            for layer, store in zip(self.layers, stores, strict=True):
                store.open(batch, layer.attention.kv_heads, (layer.attention.dim,) * 2, hidden.dtype, hidden.device)
        for store in stores or ():
            store.reserve(tokens)

        different = {id(pair): pair for pair in angles}
        key = (
            *(self, kernels_for(hidden.device), torch.get_num_threads(), hidden.dtype, hidden.shape, mask is None),
            *(qk_bits, not past, round_up(past + tokens, _KEYS_STEP), [store.pages for store in stores or ()]),
        )
        if not (stores and (binding := stores[0].binding) and binding.key == key):
            with torch.inference_mode(False):
                binding = Binding(self, key, hidden, angles, stores, mask is not None, qk_bits)
        out: torch.Tensor = binding(hidden, different.values(), stores, mask, weights)
        for store in stores or ():
            store.length += tokens
        if stores:
            stores[0].binding = binding if tokens <= DECODE_QUERIES else None
        return out

    def fits(self, stores: Sequence[Store], batch: int, dtype: torch.dtype) -> bool:
        """Whether they are what these layers would have made, in step with each other."""
        states = [(x.length, x.first, x.capacity, x._needed, x.record_past) for x in stores]
        for layer, store, state, leader in zip(self.layers, stores, states, self.leaders, strict=True):
            attention = layer.attention
            if store.window != attention.window or state != states[leader] or state[0] != states[0][0]:
                return False
            if store.length and store.form != (
                batch,
                attention.kv_heads,
                attention.dim,
                attention.dim,
                dtype,
                self.watch.device,
            ):
                return False
        return True


class _Memories:
    """A plan's tensors after the weights, and a buffer for each."""

    def __init__(self, first: int) -> None:
        self.tensors: list[torch.Tensor] = []
        self._first = first

    def add(self, x: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...] | None = None) -> Buffer:
        self.tensors.append(x)
        return Buffer(self._first + len(self.tensors) - 1, x.dtype, shape, strides or dense_strides(shape))


class _Group(NamedTuple):
    """The tensors behind one `Tables`."""

    leader: int
    seqlens: torch.Tensor
    slots: torch.Tensor
    first_slots: torch.Tensor  # those of tokens at the cache's first rows
    mask: torch.Tensor | None


class Binding:
    def __init__(
        self,
        run: Run,
        key: Hashable,
        hidden: torch.Tensor,
        angles: Sequence[Angles],
        stores: Sequence[Store] | None,
        is_masked: bool,
        qk_bits: int,
    ) -> None:
        self.key, self._runs = key, 0
        self._graph: tuple[torch.cuda.CUDAGraph, torch.Tensor] | None = None
        (batch, tokens, width), past = hidden.shape, stores[0].length if stores else 0
        different = {id(pair): pair[0] for pair in angles}
        is_paged = bool(stores) and (past > 0 or tokens <= DECODE_QUERIES)
        kind = Kind(
            *(kernels_for(hidden.device), torch.get_num_threads(), hidden.dtype),
            tuple([*different].index(id(pair)) for pair in angles),
            tuple((x.dtype, x.shape[2]) for x in different.values()),
            tuple(bits_of(store.kv_dtype) for store in stores) if stores else None,
            *(not past, is_paged, tokens == 1, is_masked, 0 if is_paged else qk_bits),
        )
        self._hidden = hidden.new_empty(hidden.shape)
        sizes = [batch, tokens, round_up(past + tokens, _KEYS_STEP), *(store.capacity for store in stores or ())]
        formulas = Formulas(sizes)
        batch_size, count, keys, *capacities = map(formulas.given, range(len(sizes)))
        self._memories = memories = _Memories(FIRST_MEMORY + len(run.watch.addresses))

        self._angles = [[x.new_empty(batch, *x.shape[1:]) for _ in range(2)] for x in different.values()]
        pairs = [
            [
                memories.add(x, (batch_size * count, x.shape[2])).narrow(1, 0, x.shape[2] >> run.doubles_angles)
                for x in pair
            ]
            for pair in self._angles
        ]
        self._real = hidden.new_empty(batch, tokens, dtype=torch.bool) if is_masked and not past else None
        real = None if self._real is None else memories.add(self._real, (batch_size, count))
        self._groups: list[_Group] = []
        tables: dict[int, Tables] = {}
        places = []
        for index, (leader, pair) in enumerate(zip(run.leaders, kind.angles, strict=True)):
            if stores and leader == index:
                tables[leader] = self._tables(stores[index], index, kind, batch_size, count, keys, capacities[index])
            stored = self._stored(stores[index], batch_size, capacities[leader]) if stores else None
            places.append(Place(*pairs[pair], stored, tables.get(leader)))  # type: ignore[call-arg]

        def bind() -> Bound:
            rows = (batch_size * count, width)
            given, out = (
                Buffer(1, hidden.dtype, rows, (width, 1)),
                _Memories(memories._first + len(memories.tensors)).add(hidden, rows),
            )
            plan = Plan(formulas, out.memory + 1)
            described = Batch(batch_size, 1 if kind.is_decoding else count, kind.is_first, is_paged, real, kind.qk_bits)
            Steps(plan, kind.kernels, described, given).add(run.layers, places, run.last_norm, out)
            return Bound(plan, list)

        self._sized = self._size(run.plans.setdefault(kind, []), sizes, bind)
        self._addresses = [0, self._hidden.data_ptr(), *run.watch.addresses, *(x.data_ptr() for x in memories.tensors)]

    def _size(self, known: list[Bound], sizes: list[int], bind: Callable[[], Bound]) -> Sized:
        for bound in known:
            if sized := bound.sized(sizes, self._hidden, [self._hidden]):
                return sized
        with delaying_forks:
            known.append(bound := bind())
        return self._size([bound], sizes, bind)

    def _tables(self, store: Store, index: int, kind: Kind, batch: int, count: int, keys: int, capacity: int) -> Tables:
        add, tokens, like = self._memories.add, self._hidden.shape[1], self._hidden
        first_slots = store.slots(store.first, store.first + tokens)
        mask = like.new_zeros(store.batch, store.capacity, dtype=torch.bool) if kind.is_masked else None
        group = _Group(index, like.new_empty(store.batch, dtype=torch.int32), first_slots.clone(), first_slots, mask)
        self._groups.append(group)
        starts = torch.arange(store.batch + 1, dtype=torch.int32, device=like.device) * tokens
        return Tables(
            add(store.table(), (batch, capacity // PAGE)),
            add(group.seqlens, (batch,)),
            None if kind.is_decoding else add(starts, (batch + 1,)),
            add(group.slots, (batch * count,)),
            None if mask is None else add(mask, (batch, capacity)),
            keys if store.window is None else smallest(keys, store.window + count),
        )

    def _stored(self, store: Store, batch: int, capacity: int) -> _Stored:
        def pages(x: torch.Tensor) -> Buffer:
            heads, width = x.shape[2], x.stride(1)
            shape = ((batch - 1) * heads + 1) * (capacity // PAGE), *x.shape[1:]
            return self._memories.add(x, shape, (PAGE * width, width, capacity * width, 1)[: x.ndim])

        own: Any = store.pages._stored
        mean = None if own.k_mean is None else self._memories.add(own.k_mean, tuple(own.k_mean.shape))
        return _Stored._make([*(None if x is None else pages(x) for x in own[:4]), mean, own.k_bits, own.v_bits])

    def __call__(
        self,
        hidden: torch.Tensor,
        angles: Iterable[Angles],
        stores: Any,
        mask: Any,
        weights: list[torch.Tensor],
    ) -> torch.Tensor:
        self._hidden.copy_(hidden)
        for (own_cos, own_sin), (cos, sin) in zip(self._angles, angles, strict=True):
            own_cos.copy_(cos)
            own_sin.copy_(sin)
        if self._real is not None:
            self._real.copy_(mask)
        for group in self._groups:
            store = stores[group.leader]
            held = store.length - store.first
            group.seqlens.fill_(held + hidden.shape[1])
            torch.add(group.first_slots, held, out=group.slots)
            if group.mask is not None:
                group.mask[:, : held + hidden.shape[1]] = mask[:, store.first :]

        def launch() -> torch.Tensor:
            return self._sized.run([self._hidden, *weights, *self._memories.tensors], self._addresses.copy())[0]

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
