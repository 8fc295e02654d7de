"""Sending CUDA tensors to a spawned process that does not install ebbflow itself."""

import os
import traceback
from pathlib import Path

import ebbflow
import torch
from harness import GIB, MIB, at_most, equal, filled, holds, run_on_ebbflow, settle

received = []


def keep(tensor):
    received.append(tensor)
    return torch.cuda.get_allocator_backend()


def check_and_overwrite(old, new):
    holds(received[-1], old)
    received[-1].fill_(new)
    torch.cuda.synchronize()


def drop():
    received.clear()


def first_byte(tensor):
    return tensor[0].item()


def resources():
    """Open descriptors, and bytes of address space."""
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    return len(os.listdir("/proc/self/fd")), pages * os.sysconf("SC_PAGE_SIZE")


def serve(connection):
    while True:
        try:
            function, arguments = connection.recv()
            reply = None, function(*arguments)
            del arguments
        except EOFError:
            return
        except Exception:
            reply = traceback.format_exc(), None
        connection.send(reply)


def in_child(function, *arguments):
    connection.send((function, arguments))
    error, result = connection.recv()
    assert error is None, f"in the child:\n{error}"
    return result


def share_while_trimming(tensor):
    equal(in_child(keep, tensor), "ebbflow")
    in_child(check_and_overwrite, 1, 2)
    holds(tensor, 2)
    # Holes, then a block that fits none of them, make the pool move pages.
    blocks = [filled(64 * MIB, 200) for _ in range(8)]
    del blocks[::2]
    holds(filled(GIB, 201), 201)
    del blocks
    ebbflow.trim()
    tensor.fill_(3)
    torch.cuda.synchronize()
    in_child(check_and_overwrite, 3, 4)
    holds(tensor, 4)
    in_child(drop)


def a_small_tensor_at_an_offset():
    blocks = [filled(160_000, 1) for _ in range(4)]
    shared = blocks.pop(next(index for index in (1, 2) if blocks[index].data_ptr() % (2 * MIB)))
    share_while_trimming(shared)
    holds(torch.cat(blocks), 1)


def a_view_into_a_tensor():
    whole = filled(40 * MIB, 1)
    share_while_trimming(whole[30 * MIB : 30 * MIB + 160_000])
    equal(torch.count_nonzero(whole != 1).item(), 160_000)


def neighbours_are_opened_and_closed_apart():
    blocks = [filled(160_000, value) for value in (1, 2)]
    in_child(keep, blocks[0])
    equal(in_child(first_byte, blocks[1]), 2)
    in_child(check_and_overwrite, 1, 3)
    in_child(drop)
    holds(blocks[0], 3)


def a_tensor_from_outside_the_pool():
    pool = torch.cuda.MemPool(no_split=True)
    with torch.cuda.use_mem_pool(pool):
        tensor = filled(3 * MIB, 1)
    share_while_trimming(tensor)


def a_tensor_from_a_process_that_is_not_on_ebbflow():
    near_end, far_end = context.Pipe()
    sender = context.Process(target=send_natively, args=(far_end,), daemon=True)
    sender.start()
    far_end.close()
    backend, tensor = near_end.recv()
    equal(backend, "native")
    holds(tensor, 5)
    del tensor
    near_end.send(None)
    sender.join()


def send_natively(connection):
    connection.send((torch.cuda.get_allocator_backend(), filled(MIB, 5)))
    connection.recv()


def a_large_tensor():
    share_while_trimming(filled(512 * MIB, 1))


def memory_stays_until_the_receiver_drops_it():
    torch.cuda.ipc_collect()
    held = settle()
    in_child(keep, filled(256 * MIB, 1))
    settle()
    holds(filled(256 * MIB, 200), 200)
    in_child(check_and_overwrite, 1, 2)
    in_child(drop)
    torch.cuda.ipc_collect()
    at_most(settle(), held + 32 * MIB)


def a_thousand_sends_leak_nothing():
    def send(count):
        for index in range(count):
            equal(in_child(first_byte, filled(160_000, index % 256)), index % 256)
        torch.cuda.ipc_collect()
        return resources(), in_child(resources)

    for before, after in zip(send(20), send(1000), strict=True):
        at_most(after[0], before[0] + 16)
        at_most(after[1], before[1] + 512 * MIB)


def the_child_exits_cleanly():
    connection.close()
    child.join()
    equal(child.exitcode, 0)


if __name__ == "__main__":
    context = torch.multiprocessing.get_context("spawn")
    connection, far_end = context.Pipe()
    child = context.Process(target=serve, args=(far_end,), daemon=True)
    child.start()
    far_end.close()
    run_on_ebbflow(
        a_small_tensor_at_an_offset,
        a_view_into_a_tensor,
        a_large_tensor,
        neighbours_are_opened_and_closed_apart,
        a_tensor_from_outside_the_pool,
        a_tensor_from_a_process_that_is_not_on_ebbflow,
        memory_stays_until_the_receiver_drops_it,
        a_thousand_sends_leak_nothing,
        the_child_exits_cleanly,
    )
