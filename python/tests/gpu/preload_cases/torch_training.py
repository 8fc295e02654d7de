"""Uses cuBLAS, cuDNN, cuFFT and a graph from PyTorch, and prints the results and each library's allocations as JSON."""

import json

import ebbflow
import torch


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
    torch.cuda.empty_cache()
    counts = {name: share.allocations for name, share in ebbflow.stats().libraries.items()}
    print(json.dumps({"results": results, "allocations": counts}))


if __name__ == "__main__":
    main()
