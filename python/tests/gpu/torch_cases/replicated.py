"""DDP over NCCL with one rank. Started by torchrun, and never installs ebbflow."""

import torch
import torch.distributed as dist
from harness import GIB, MIB, equal, filled, holds, is_on_ebbflow, raises, run
from parallel_model import check_training


def ddp_matches_plain_training():
    check_training(lambda model: torch.nn.parallel.DistributedDataParallel(model, device_ids=[0]))


def a_collective_outlives_its_input():
    output = filled(64 * MIB, 0)
    work = dist.all_gather_into_tensor(output, filled(64 * MIB, 5), async_op=True)
    bystander = filled(64 * MIB, 6)
    work.wait()
    holds(output, 5)
    holds(bystander, 6)


def the_command_line_limit_reaches_the_rank():
    import ebbflow

    equal(ebbflow.stats().limit, 4 * GIB)
    with raises(torch.OutOfMemoryError):
        filled(5 * GIB, 1)


if __name__ == "__main__":
    dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
    try:
        run(
            ddp_matches_plain_training,
            a_collective_outlives_its_input,
            is_on_ebbflow,
            the_command_line_limit_reaches_the_rank,
        )
    finally:
        dist.destroy_process_group()
