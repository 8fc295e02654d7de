"""FSDP over NCCL with one rank."""

import tempfile

import ebbflow
import torch
import torch.distributed as dist
from harness import is_on_ebbflow, run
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


if __name__ == "__main__":
    ebbflow.torch.install()
    with tempfile.TemporaryDirectory() as folder:
        device = torch.device("cuda", 0)
        dist.init_process_group("nccl", init_method=f"file://{folder}/store", rank=0, world_size=1, device_id=device)
        try:
            run(is_on_ebbflow, fsdp1_matches_plain_training, fully_shard_matches_plain_training)
        finally:
            dist.destroy_process_group()
