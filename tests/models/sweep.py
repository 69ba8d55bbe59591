"""Takes a tiny model of each causal architecture in transformers through tritonark, and compares it with its twin.

One check quantizes, saves and loads it. The other loads an AWQ copy of its checkpoint. `make sweep` runs both.
"""

import argparse
import collections
import copy
import tempfile
import textwrap
import traceback
import warnings
from pathlib import Path

import torch

import tritonark
from bench.measure import print_row, relative_error
from tests.models import shrinking, tiny
from tests.models.tiny import transformers
from tritonark.models import _layers

MATCHES, GROUP = "matches", 32
_TOLERANCE = 1e-3  # of float32 logits; rounding to 4 bits moves them by a tenth
_AWQ_SHIFTS = 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])
_PLAIN, _TRANSPOSED = torch.inf, -torch.inf


def _logits(model, decodes):
    """Of a prompt, and of one step from the cache, for which some models read weights in another way."""
    torch.manual_seed(0)
    logits = [model(tiny.tokens(), use_cache=False).logits.flatten()]
    if decodes:
        options = {"max_new_tokens": 2, "min_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
        logits += [x.flatten() for x in model.generate(tiny.tokens(), do_sample=False, **options).logits]
    return torch.cat(logits)


def _compare(model, twin):
    assert tiny.int4_layers(model), "no layer has 4 bits"
    try:
        expected, decodes = _logits(twin, True), True
    except Exception:  # transformers cannot generate with this tiny config
        expected, decodes = _logits(twin, False), False
    error = relative_error(_logits(model, decodes), expected)
    assert error < _TOLERANCE, f"its logits are off by {error:.2g}"


def check_saved(floats, folder):
    try:
        model, twin = tiny.with_twin(floats)
        outcome = MATCHES
    except ValueError as error:
        if "To leave them as they are" not in str(error):
            raise
        experts = [name for name, layer in floats.named_modules() if _layers.are_experts(layer)]
        head = [name for name, layer in floats.named_modules() if layer in _layers._heads_and_routers(floats)]
        model, twin = tiny.with_twin(floats, skip=experts + head)
        outcome = "matches, with its experts skipped"
    _compare(model, twin)
    model.save_pretrained(folder)
    _compare(tritonark.from_pretrained(folder), twin)
    return outcome


def _marked_keys(floats, folder):
    """The checkpoint's names of the matrices that AWQ rounds: those in the blocks, but for routers."""
    marked = copy.deepcopy(floats)
    blocks = {x for each in marked.modules() if isinstance(each, torch.nn.ModuleList) for x in each.modules()}
    for layer in blocks - _layers._heads_and_routers(marked):
        if isinstance(layer, torch.nn.Linear) or (_layers.is_transposed(layer) and not _layers.are_experts(layer)):
            layer.weight.fill_(_TRANSPOSED if _layers.is_transposed(layer) else _PLAIN)
        for x in layer.parameters(recurse=False) if _layers.are_experts(layer) else ():
            x.fill_(_PLAIN)
    marked.save_pretrained(folder)
    tensors = tiny.safetensors.load_file(folder / "model.safetensors")
    matrices = {key: x for key, x in tensors.items() if key.endswith(".weight") and x.ndim == 2}
    return {
        key: bool(x[0, 0] < 0) for key, x in matrices.items() if x.isinf().all() and not any(n % 8 for n in x.shape)
    }


def _awq_words(values):
    return (values.unflatten(1, (-1, 8)).long() << _AWQ_SHIFTS).sum(2).int()


def _as_awq(matrix):
    """AWQ's tensors for `matrix` [K, N], and the values that they hold."""
    groups = torch.arange(len(matrix)) // GROUP
    scales = torch.stack([rows.abs().amax(0) / 7 + 1e-4 for rows in matrix.split(GROUP)]).half()
    zeros = torch.randint(7, 10, scales.shape)
    values = ((matrix / scales[groups]).round() + zeros[groups]).clamp(0, 15)
    tensors = {"qweight": _awq_words(values), "qzeros": _awq_words(zeros), "scales": scales}
    return tensors, (values - zeros[groups]) * scales[groups].float()


def check_awq(floats, folder):
    keys = _marked_keys(floats, folder / "marked")
    for name in ("twin", "awq"):
        floats.save_pretrained(folder / name)
    with tiny.edited_tensors(folder / "twin") as twin, tiny.edited_tensors(folder / "awq") as awq:
        for key, is_transposed in keys.items():
            tensors, values = _as_awq(awq.pop(key) if is_transposed else awq.pop(key).T)
            awq.update({key.removesuffix("weight") + field: x for field, x in tensors.items()})
            twin[key] = values if is_transposed else values.T
    with tiny.edited_json(folder / "awq" / "config.json") as config:
        config["quantization_config"] = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}
    _compare(tritonark.from_pretrained(folder / "awq"), type(floats).from_pretrained(folder / "twin"))
    return MATCHES


def _outcome(check, floats):
    with tempfile.TemporaryDirectory() as folder:
        try:
            return check(copy.deepcopy(floats), Path(folder))
        except Exception as error:
            last = traceback.extract_tb(error.__traceback__)[-1]
            is_ours = isinstance(error, ValueError) and Path(tritonark.__file__).parent in Path(last.filename).parents
            place = f" ({Path(last.filename).name}:{last.lineno})"
            return f"refused: {error}" if is_ours else f"FAILS: {type(error).__name__}: {error}{place}"


@torch.no_grad()
def outcomes(kind):
    try:
        floats = shrinking.model_of(kind)
        assert _logits(floats, False).isfinite().all()
    except Exception as error:
        return (f"untested: {type(error).__name__}: {error}",) * 2
    return _outcome(check_saved, floats), _outcome(check_awq, floats)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help="model types; the default is all")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    table = collections.defaultdict(list)
    for kind in parser.parse_args().kinds or shrinking.KINDS:
        results = outcomes(kind)
        print(kind, *(textwrap.shorten(each, 300) for each in results), sep=" | ", flush=True)
        table[tuple(each.partition(":")[0] for each in results)].append(f"`{kind}`")
    print(f"\nWith transformers {transformers.__version__}:\n")
    print("| `quantize_model` | AWQ | Count | Model types |\n|---|---|---|---|")
    for results, kinds in sorted(table.items()):
        print_row(*results, len(kinds), ", ".join(kinds))
    raise SystemExit(any("FAILS" in results for results in table))


if __name__ == "__main__":
    main()
