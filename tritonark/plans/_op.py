"""The one path from a call to its kernels: describe, bind, run."""

from __future__ import annotations

import operator
import threading
from collections import OrderedDict
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar, get_type_hints

import torch

from tritonark.autotune import _policy, _strict
from tritonark.autotune._lookup import with_tuned
from tritonark.backends import _isa
from tritonark.backends._first_use import delaying_forks, freed_in_children
from tritonark.backends._toolchain import CannotCompileError
from tritonark.common._environment import getenv
from tritonark.common._formulas import Formulas
from tritonark.kernels._buffers import LINE, Buffer
from tritonark.kernels._calls import Length, OptionalTensor, Tensor
from tritonark.kernels._interface import Kernels
from tritonark.kernels._plan import Plan
from tritonark.kernels._space import DEFAULT, Settings, Shape
from tritonark.plans._run import Bound, Sized
from tritonark.weights._packed import TENSOR_NAMES, PackedWeight

Call = TypeVar("Call", bound=tuple[Any, ...])

EVERY_AXIS = range(64)
_ISA_VARIABLE = _isa.VARIABLE.encode()
_MOST_REMEMBERED = 2048  # in each table; the oldest makes room
_MOST_VARIANTS = 32  # plans for one description
_CHECKED_ON_DEVICE = ("offsets", "block_table", "slots")  # the fallback would trust them
_UNREADABLE = (AttributeError, RuntimeError, TypeError)  # what reading a tensor raises if the checks will refuse it


class Form(NamedTuple):
    """A tensor without its address, lengths and strides."""

    dtype: torch.dtype
    device: torch.device
    shape: tuple[int | None, ...]  # None for a length
    strides: tuple[int, ...] | None  # None if it has a length
    aligned: bool


class Description(NamedTuple):
    """All that a plan is bound for."""

    op: Op[Any]
    options: Hashable  # every field of the call that is neither a tensor nor a length
    forms: tuple[Form | None, ...]  # of its tensors, and then its results
    settings: frozenset[tuple[str, int]]
    kernels: Kernels
    threads: int


_plans: OrderedDict[Description, tuple[Bound, ...]] = OrderedDict()
_recent: OrderedDict[Hashable, Sized] = OrderedDict()  # plans whose formulas were evaluated for some call's sizes
_remembering = freed_in_children(threading.Lock())


def _remember(table: OrderedDict[Any, Any], key: object, value: object) -> None:
    with _remembering:
        table[key] = value
        if len(table) > _MOST_REMEMBERED:
            table.popitem(last=False)


def forget_plans() -> None:
    with _remembering:
        _plans.clear()
        _recent.clear()


def _replaced(record: Any, name: str, value: Any) -> Any:
    field, _, rest = name.partition(".")
    return record._replace(**{field: _replaced(getattr(record, field), rest, value) if rest else value})


def _getter(names: Sequence[str]) -> Callable[[Any], tuple[Any, ...]]:
    """Gives a tuple, however few the names."""
    if len(names) == 1:
        get = operator.attrgetter(*names)
        return lambda call: (get(call),)
    return operator.attrgetter(*names) if names else lambda _: ()


class Op(Generic[Call]):
    """A subclass names its record and its results, and overrides the methods down to `bind`."""

    record: ClassVar[type]  # from kernels/_calls.py. Its first field is a tensor
    results: ClassVar[tuple[str, ...]] = ("out",)
    written: ClassVar[tuple[str, ...]] = ()  # the call's tensors that it changes

    def check(self, call: Call) -> None:
        """Refuses tensors that do not fit each other or the options. It sees each set of sizes at least once."""

    def allocate(self, call: Call) -> list[torch.Tensor]:
        """The results, unfilled. The call's tensors may be fake."""
        raise NotImplementedError

    def length_axes(self, call: Call) -> Mapping[str, Container[int]]:
        """By the name of a tensor or result. All other sizes are part of the description."""
        raise NotImplementedError

    def shape_of(self, call: Call) -> Shape | None:
        """For the tuner, if the op has settings."""
        return None

    def bind(self, plan: Plan, kernels: Kernels, call: Call, settings: Settings, results: Sequence[Buffer]) -> None:
        """Adds the steps. The call holds buffers and symbols."""
        raise NotImplementedError

    def __init__(self) -> None:
        hints = get_type_hints(self.record, include_extras=True)
        inputs, weights, self._length_names = (
            [name for name, hint in hints.items() if hint in kinds]
            for kinds in ((Tensor, OptionalTensor), (PackedWeight,), (Length,))
        )
        options = [name for name in hints if name not in inputs + weights + self._length_names]
        options += [f"{name}.format" for name in weights]
        self._tensor_names = inputs + [f"{name}.{part}" for name in weights for part in TENSOR_NAMES]
        self.inputs_of, self._weights_of, self.tensors_of = map(_getter, (inputs, weights, self._tensor_names))
        self._options_of, self._lengths_of = _getter(options), _getter(self._length_names)
        self._numbers_of = _getter(options + self._length_names)

    def run(self, call: Call) -> list[torch.Tensor]:
        """Calls often repeat their sizes, as a model's layers do. Those skip the checks and the formulas."""
        inputs, addresses = self.inputs_of(call), [0]
        try:
            key = [self, self._numbers_of(call), _policy.stamp()]
            if inputs[0].is_cpu:  # in a new Python thread, asking is also what makes OpenMP follow torch's count
                key += getenv(_ISA_VARIABLE), torch.get_num_threads()
            for x in inputs:
                if x is None:
                    addresses.append(0)
                    key.append(None)
                else:
                    addresses.append(address := x.data_ptr())
                    key += x.dtype, x.device, x.shape, x.stride(), address % LINE
            for words, scales, zeros, order, _ in self._weights_of(call):  # a weight's format tells the rest
                first, second, third = words.data_ptr(), scales.data_ptr(), zeros.data_ptr()
                addresses += first, second, third, (fourth := 0 if order is None else order.data_ptr())
                key += words.device, scales.dtype, order is None
                if (first | second | third | fourth) % LINE:
                    key.append((first % LINE, second % LINE, third % LINE, fourth % LINE))
        except _UNREADABLE:
            self.check(call)
            raise
        if sized := _recent.get(sizes := tuple(key)):
            return sized.run(call, addresses)

        with delaying_forks:  # the first call imports the kernels
            self.check(call)
            results, device = self.allocate(call), inputs[0].device
            kernels, explicit = _strict.kernels_for(device), dict(getattr(call, "config", ()))
        try:
            if explicit or (shape := self.shape_of(call)) is None:
                sized = self.sized(call, kernels, explicit or DEFAULT, results)
            else:
                sized = with_tuned(lambda tuned: self.sized(call, kernels, tuned, results), shape, kernels, device)
        except CannotCompileError as error:
            if not kernels.waits and any(getattr(call, name, None) is not None for name in _CHECKED_ON_DEVICE):
                raise
            sized = self.sized(call, _strict.fallback_after(error), DEFAULT, results)
        if not sized.plan.is_provisional:
            _remember(_recent, sizes, sized)
        with delaying_forks:  # it may be the first to use one of torch's ops
            return sized.run(call, addresses, results)

    def sized(self, call: Call, kernels: Kernels, settings: Settings, results: Sequence[torch.Tensor]) -> Sized:
        """The plan for a checked call, at its sizes. It is bound only if none of its description's plans fits them."""
        description, sizes = self._describe(call, kernels, settings, results)
        known = _plans.get(description, ())
        for bound in known:
            if sized := bound.sized(sizes, call[0], results):
                return sized
        with delaying_forks:
            bound = self._bind(call, description, sizes)
        if not bound.plan.is_provisional:
            _remember(_plans, description, (bound, *known)[:_MOST_VARIANTS])
        sized = bound.sized(sizes, call[0], results)
        assert sized
        return sized

    def _describe(
        self, call: Call, kernels: Kernels, settings: Settings, results: Sequence[torch.Tensor]
    ) -> tuple[Description, list[int]]:
        """The description, and the sizes that it leaves out: the lengths, and the strides of tensors that have any."""
        lengths, forms, sizes = self.length_axes(call), list[Form | None](), list(self._lengths_of(call))
        for name, x in zip((*self._tensor_names, *self.results), (*self.tensors_of(call), *results), strict=True):
            if x is None:
                forms.append(None)
                continue
            shape, strides = x.shape, x.stride()
            if axes := lengths.get(name):
                sizes += *shape, *strides
                shape, strides = tuple([None if axis in axes else size for axis, size in enumerate(shape)]), None
            forms.append(Form(x.dtype, x.device, tuple(shape), strides, x.data_ptr() % kernels.alignment == 0))
        items, threads = frozenset(settings.items()), torch.get_num_threads()
        return Description(self, self._options_of(call), tuple(forms), items, kernels, threads), sizes

    def _bind(self, call: Call, description: Description, sizes: list[int]) -> Bound:
        formulas = Formulas(sizes)
        symbols = map(formulas.given, range(len(sizes)))  # in the order of `_describe`
        for name in self._length_names:
            call = _replaced(call, name, next(symbols))
        buffers: list[Any] = [
            form and _buffer(memory, form, symbols) for memory, form in enumerate(description.forms, 1)
        ]
        for name in self._tensor_names:
            call = _replaced(call, name, buffers.pop(0))
        plan = Plan(formulas, 1 + len(description.forms))
        self.bind(plan, description.kernels, call, dict(description.settings), buffers)
        return Bound(plan, self.tensors_of)


def _buffer(memory: int, form: Form, symbols: Iterator[int]) -> Buffer:
    shape: Any = form.shape
    if form.strides is None:
        shape = tuple(symbol if size is None else size for size, symbol in zip(shape, symbols, strict=False))
    strides = tuple(next(symbols) for _ in shape) if form.strides is None else form.strides
    return Buffer(memory, form.dtype, shape, strides, aligned=form.aligned)
