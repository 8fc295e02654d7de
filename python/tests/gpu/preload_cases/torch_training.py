"""Uses cuBLAS, cuDNN, cuFFT, NCCL and a graph from PyTorch, and prints the results and who allocated, as JSON."""

import json

import ebbflow
import torch
import torch.distributed as dist


def main() -> None:
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(16 * 30 * 30, 10)
    model, x = torch.nn.Sequential(*layers).cuda(), torch.randn(64, 3, 32, 32).cuda()
    for _ in range(5):
        loss = (model(x) - 1).square().mean()
        slopes = torch.autograd.grad(loss, list(model.parameters()))
        for weight, slope in zip(model.parameters(), slopes, strict=True):
            weight.data -= 1e-4 * slope
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = (x * 2).square().sum()
    x += 1
    graph.replay()
    results = [loss.item(), doubled.item(), torch.view_as_real(torch.fft.rfft2(x)).square().sum().item()]
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=x.device)
    gathered = torch.zeros_like(x)
    dist.all_gather_into_tensor(gathered, x)
    assert torch.equal(gathered, x)
    dist.destroy_process_group()
    torch.cuda.empty_cache()
    counts = {name: share.allocations for name, share in ebbflow.stats().libraries.items()}
    print(json.dumps({"results": results, "allocations": counts}))


if __name__ == "__main__":
    main()
