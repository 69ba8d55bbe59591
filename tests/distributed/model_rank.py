"""One rank under torchrun: loads each model in FOLDER with `tp_plan="auto"`, and saves what it gives and holds."""

import os
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import tritonark
from tests.models import tiny

torch.set_num_threads(1)
for folder in sorted(Path(sys.argv[1]).iterdir()):
    model = tritonark.from_pretrained(folder, tp_plan="auto")
    results = {"logits": tiny.logits_of(model), "bytes": torch.tensor(tiny.held_bytes(model))}
    results["tokens"] = model.generate(tiny.tokens(), max_new_tokens=4, do_sample=False)
    save_file(results, folder / f"rank{os.environ['RANK']}.results")
    with pytest.raises(ValueError, match="sharded over ranks"):
        model.save_pretrained(folder / "again")
torch.distributed.barrier()
torch.distributed.destroy_process_group()
