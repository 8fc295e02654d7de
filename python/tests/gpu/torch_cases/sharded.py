"""FSDP over NCCL with one rank."""

import tempfile

import ebbflow
import torch
import torch.distributed as dist
from harness import equal, is_on_ebbflow, run, settle
from parallel_model import check_training
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy


def fsdp1_matches_plain_training():
    policy = ModuleWrapPolicy({torch.nn.Linear})
    check_training(lambda model: FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=0))


def fully_shard_matches_plain_training():
    def shard(model):
        for module in (model[0], model[2], model):
            fully_shard(module)
        return model

    check_training(shard)


def train_with_a_prefetcher(after_step):
    """FSDP2 makes gradients on its own stream, and the optimizer reads them on the main one with no mark."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(1024, 1024, bias=False, device="cuda") for _ in range(4)]
    model = torch.nn.Sequential(*layers)
    for module in (*layers, model):
        fully_shard(module)
    optimizer, loader = torch.optim.SGD(model.parameters(), lr=0.1), torch.cuda.Stream()
    data = torch.randn(1024, 1024).pin_memory()
    for step in range(10):
        with torch.cuda.stream(loader):
            parts = [data[: 300 + 71 * step].cuda(non_blocking=True) for _ in range(8)]
        torch.cuda.current_stream().wait_stream(loader)
        for part in parts:
            part.record_stream(torch.cuda.current_stream())
        model(sum(parts)).square().mean().backward()
        torch.cuda.synchronize()
        torch.cuda._sleep(60_000_000)
        optimizer.step()
        optimizer.zero_grad()
        after_step()
    return torch.cat([weight.detach().to_local().cpu() for weight in model.parameters()])


def gradients_outlast_a_prefetcher_and_empty_cache_while_the_host_runs_ahead():
    expected = train_with_a_prefetcher(torch.cuda.synchronize)
    for after_step in (lambda: None, torch.cuda.empty_cache):
        settle()
        equal(int((train_with_a_prefetcher(after_step) != expected).sum()), 0)


if __name__ == "__main__":
    ebbflow.torch.install()
    with tempfile.TemporaryDirectory() as folder:
        device = torch.device("cuda", 0)
        dist.init_process_group("nccl", init_method=f"file://{folder}/store", rank=0, world_size=1, device_id=device)
        try:
            run(
                is_on_ebbflow,
                fsdp1_matches_plain_training,
                fully_shard_matches_plain_training,
                gradients_outlast_a_prefetcher_and_empty_cache_while_the_host_runs_ahead,
            )
        finally:
            dist.destroy_process_group()
