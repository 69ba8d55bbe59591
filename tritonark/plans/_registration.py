"""Makes an op known to PyTorch, so that it can be compiled and traced. Calls that nothing observes skip that cost."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, get_type_hints

import torch
from torch import is_grad_enabled
from torch._C import _is_torch_function_mode_enabled, _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling

from tritonark.common._checks import PLAIN_TYPES
from tritonark.kernels._calls import Config
from tritonark.plans._gradients import for_inference, in_transform
from tritonark.plans._op import Call, Op
from tritonark.weights._layouts import checked
from tritonark.weights._packed import PackedWeight, WeightFormat

_LIBRARY = torch.library.Library("tritonark", "FRAGMENT")
_SCHEMA_TYPES: dict[Any, str] = {bool: "bool", int: "SymInt", float: "float", str: "str"}
_SCHEMA_TYPES |= {kind | None: f"{name}?" for kind, name in _SCHEMA_TYPES.items()}

# A config and a weight are each several arguments of a PyTorch op.
_CONFIG = ("str[] {}keys", "int[] {}values")
_WEIGHT = (
    *("Tensor {}words", "Tensor {}scales", "Tensor {}zeros", "Tensor? {}order"),
    *("SymInt {}outputs", "SymInt {}inputs", "SymInt {}slots", "SymInt {}block", "SymInt {}layout"),
)


def _schema(record: Any, prefixes: Mapping[str, str], written: Sequence[str] = ()) -> Iterator[str]:
    """Fields after the config have their defaults, so that graphs exported without them still run."""
    defaults = {}
    for name, hint in get_type_hints(record, include_extras=True).items():
        if hint in (Config, PackedWeight):
            prefix, defaults = prefixes.get(name, f"{name}_"), record._field_defaults
            yield from (argument.format(prefix) for argument in (_CONFIG if hint == Config else _WEIGHT))
        else:
            kind = _SCHEMA_TYPES.get(hint) or hint.__metadata__[0]
            kind = kind.replace("Tensor", f"Tensor(a{written.index(name)}!)") if name in written else kind
            yield f"{kind} {name}={defaults[name]!r}".replace("'", '"') if name in defaults else f"{kind} {name}"


def _arguments_of(call: Any) -> list[Any]:
    arguments: list[Any] = []
    for name, value in zip(call._fields, call, strict=True):
        if name == "config":
            arguments += [[key for key, _ in value], [setting for _, setting in value]]
        elif isinstance(value, PackedWeight):
            arguments += [*value.tensors, *value.format.numbers]
        else:
            arguments.append(value)
    return arguments


def _call_of(record: Any, weights: Sequence[str], arguments: Sequence[Any]) -> Any:
    """Undoes `_arguments_of`. PyTorch leaves out trailing arguments that have their defaults."""
    rest, fields = list(arguments), list[Any]()
    for name in record._fields:
        if name == "config":
            fields.append(tuple(zip(rest.pop(0), rest.pop(0), strict=True)))
        elif name in weights:
            words, scales, zeros, order, *numbers = [rest.pop(0) for _ in _WEIGHT]
            fields.append(PackedWeight(words, scales, zeros, order, WeightFormat.of_numbers(words.shape[0], numbers)))
        elif rest:
            fields.append(rest.pop(0))
    return record(*fields)


def register(
    name: str, op: Op[Call], backward: Any = None, **prefixes: str
) -> Callable[[Call], Sequence[torch.Tensor]]:
    """The function that runs a call. `prefixes` start the names of a config's or a weight's arguments."""
    weights = [field for field, hint in get_type_hints(op.record).items() if hint is PackedWeight]
    single = len(op.results) == 1

    def on_arguments(method: Callable[[Call], list[torch.Tensor]]) -> Callable[..., Any]:
        def function(*arguments: Any) -> Any:
            results = method(_call_of(op.record, weights, arguments))
            return results[0] if single else tuple(results) or None

        return function

    def run_checked(call: Any) -> list[torch.Tensor]:
        """A graph may be given anything in place of a weight's tensors."""
        return op.run(call._replace(**{name: checked(getattr(call, name)) for name in weights}) if weights else call)

    returns = "Tensor" if single else f"({', '.join(['Tensor'] * len(op.results))})"
    _LIBRARY.define(f"{name}({', '.join(_schema(op.record, prefixes, op.written))}) -> {returns}")
    _LIBRARY.impl(name, on_arguments(run_checked), "CompositeExplicitAutograd")
    torch.library.register_fake(f"tritonark::{name}", on_arguments(op.allocate), lib=_LIBRARY)
    in_pytorch = for_inference(getattr(torch.ops.tritonark, name).default, backward)

    def run(call: Call) -> Sequence[torch.Tensor]:
        if not (
            is_dynamo_compiling()
            or _len_torch_dispatch_stack()
            or _is_torch_function_mode_enabled()
            or _is_tracing()
            or in_transform()
        ):
            for x in op.inputs_of(call):
                if x is not None and (
                    type(x) not in PLAIN_TYPES or x.is_meta or x.is_neg() or (x.requires_grad and is_grad_enabled())
                ):
                    break
            else:  # nothing traces or differentiates the call
                return op.run(call)
        op.check(call)
        results = in_pytorch(*_arguments_of(call))
        return [results] if single else results or ()

    return run
