"""A tensor-parallel MLP and ring attention, each compared with the same work in one process.

torchrun --standalone --nproc-per-node 2 examples/two_devices.py [--device cuda]
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F

import tritonark
from tritonark.distributed import ColumnParallelLinear, RowParallelLinear, ring_attention


def gated(x: torch.Tensor) -> torch.Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def mlp(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Each rank keeps a share of both weights, and the block costs one all-reduce."""
    gate_up = tritonark.Int4Weight.quantize(torch.randn(2 * 1536, 512) / 23).to(device)
    down = tritonark.Int4Weight.quantize(torch.randn(512, 1536) / 39).to(device)
    x = torch.randn(16, 512).to(device)
    first, second = ColumnParallelLinear(gate_up, parts=2), RowParallelLinear(down)
    return second(gated(first(x))), tritonark.w4a16_linear(gated(tritonark.w4a16_linear(x, gate_up)), down)


def attention(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Each rank passes its own stretch of the sequence. The difference is that of INT8's rounding."""

    def own(x: torch.Tensor) -> torch.Tensor:
        return x.tensor_split(dist.get_world_size(), dim=2)[dist.get_rank()]

    q, k, v = torch.randn(3, 1, 4, 4096, 64).to(device)
    out = ring_attention(own(q), own(k), own(v), is_causal=True)
    return out, own(F.scaled_dot_product_attention(q, k, v, is_causal=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda", "xpu"], default="cpu", help="a GPU for each rank, or CPUs")
    device = torch.device(parser.parse_args().device)
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun --standalone --nproc-per-node 2")
    if device.type != "cpu":
        device = torch.device(device.type, int(os.environ["LOCAL_RANK"]))
        torch.accelerator.set_device_index(device)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    torch.manual_seed(0)  # every rank makes the same weights and inputs
    for demonstration in (mlp, attention):
        out, alone = demonstration(device)
        difference = (out - alone).norm() / alone.norm()
        dist.all_reduce(difference, dist.ReduceOp.MAX)
        if dist.get_rank() == 0:
            print(f"{demonstration.__name__} on {dist.get_world_size()} ranks differs from one by {difference:.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
