"""Under a limit that is too small, cold tensors move, and each program gives the same bits as on a large card."""

import ctypes
import functools
import io
import random
import sys
import tempfile

import ebbflow
import torch
import torch.distributed as dist
from harness import MIB, at_most, equal, filled, headroom, holds, run_on_ebbflow, settle
from offloaded_programs import Programs
from torch.distributed.fsdp import fully_shard

PROGRAMS = Programs("cuda", 1024, 1024)
KINDS = [torch.float32, torch.bfloat16]


def fetched():
    return ebbflow.torch.offloading().fetched_bytes


def same_bits(program, room=80 * MIB):
    resident = [result.detach().cpu() for result in program()]
    before = fetched()
    with headroom(room):
        offloaded = [result.detach().cpu() for result in program()]
    print(f"fetched {(fetched() - before) // MIB} MiB")
    assert fetched() > before
    assert all(one.equal(other) for one, other in zip(resident, offloaded, strict=True))


def check_of(program):
    return functools.wraps(program)(lambda: same_bits(program))


def nothing_is_armed_while_all_fits():
    PROGRAMS.plain()
    equal(ebbflow.torch.offloading(), ebbflow.torch.Offloading(False, 0, 0))


def frozen_weights_are_written_back_once_and_fetched_as_far_as_they_lack():
    with headroom(128 * MIB), torch.no_grad():
        model, x = PROGRAMS.model(64), torch.ones(8, 1024, device="cuda")
        for _ in range(8):
            before = ebbflow.torch.offloading()
            model(x).sum().item()
        after = ebbflow.torch.offloading()
        equal(after.written_back_bytes, before.written_back_bytes)
        assert 128 * MIB <= after.fetched_bytes - before.fetched_bytes <= 168 * MIB, (before, after)


def a_loaded_model_moves_too():
    file = io.BytesIO()
    torch.save(PROGRAMS.model(64), file)
    with headroom(128 * MIB), torch.no_grad():
        model, x = torch.load(io.BytesIO(file.getvalue()), weights_only=False), torch.ones(8, 1024, device="cuda")
        for _ in range(4):
            before = fetched()
            model(x).sum().item()
        assert fetched() - before >= 128 * MIB


def writes_by_boxed_operators_outlast_a_move():
    """Their arguments are not at the bottom of the stack that the hook is shown."""

    def scaling(weight, tensor):
        tensor.add_(1)
        return weight * 2

    scripted = torch.jit.CompilationUnit("def run(one, tensor):\n  return one.neg(), tensor.add_(one)\n")
    one = torch.ones((), device="cuda")
    writers = [
        lambda tensor: torch.func.grad(scaling)(one, tensor),
        lambda tensor: torch.vmap(lambda half: half.addcmul_(one, one))(tensor.view(2, -1)),
        lambda tensor: scripted.run(one, tensor),
    ]
    for write in writers:
        with headroom(128 * MIB):
            tensors = [torch.zeros(4 * MIB, device="cuda") for _ in range(16)]
            for _ in range(4):
                before = ebbflow.torch.offloading()
                for tensor in tensors:
                    # This fetches it, and the host keeps its copy.
                    tensor.sum()
                    write(tensor)
            assert ebbflow.torch.offloading().written_back_bytes >= before.written_back_bytes + 128 * MIB
            for tensor in tensors:
                holds(tensor, 4)
            del tensors, tensor


def a_save_outlasts_moves_in_its_middle():
    """As when another thread works meanwhile. A save must not take two tensors that had one address for the same."""

    class Sweep:
        def __reduce__(self):
            for tensor in random.Random(fetched()).sample(tensors, 48):
                tensor.neg()
            return int, ()

    with headroom(128 * MIB):
        tensors = [torch.ones(4 * MIB // kind.itemsize, dtype=kind, device="cuda") for kind in KINDS * 32]
        before, file = fetched(), io.BytesIO()
        torch.save([(tensor, Sweep()) for tensor in tensors], file)
        assert fetched() > before
    assert all(saved.eq(1).all() for saved, _ in torch.load(io.BytesIO(file.getvalue()), weights_only=False))


def a_tensor_that_is_away_comes_back_to_be_sent():
    with headroom(128 * MIB):
        tensors = [filled(16 * MIB, at) for at in range(24)]
        for _ in range(2):
            for tensor in tensors:
                tensor.add_(0)
        for at in (0, 7, 14):
            storage = tensors[at].untyped_storage()
            *_, counter, offset, _, _ = storage._share_cuda_()
            storage._release_ipc_counter_cuda(counter, offset)
            holds(tensors[at], at)


def the_first_tensor_to_overflow_comes_back_to_be_sent_from_a_busy_gpu():
    with headroom(128 * MIB):
        tensors = [filled(16 * MIB, 1)]
        while not ebbflow.torch.offloading().is_armed:
            tensors.append(tensors[0] + 1)
        storage = tensors.pop().untyped_storage()
        del tensors
        torch.cuda._sleep(100_000_000)
        *_, counter, offset, _, _ = storage._share_cuda_()
        storage._release_ipc_counter_cuda(counter, offset)


def subclasses_give_their_addresses():
    class Plain(torch.Tensor):
        pass

    class Strict(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, *args, **kwargs):
            is_known = function.__name__ == "data_ptr"
            return super().__torch_function__(function, *args, **kwargs) if is_known else NotImplemented

    tensor = torch.ones(2, device="cuda")
    equal(tensor.as_subclass(Strict).data_ptr(), tensor.data_ptr())
    compiled = torch.compile(lambda x: x if (x + 1).data_ptr() else None, backend="eager")
    assert compiled(tensor.as_subclass(Plain)) is not None


def no_move_lands_on_what_was_freed_under_a_side_streams_work():
    side = torch.cuda.Stream()
    with headroom(128 * MIB):
        weights = [filled(16 * MIB, 2) for _ in range(16)]
        for weight in weights * 3:
            weight.max()
        x, before = filled(48 * MIB, 1), fetched()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(400_000_000)
            largest = x.max()
            del x
            for weight in weights:
                weight.max()
        torch.cuda.current_stream().wait_stream(side)
        assert largest.item() == 1 and fetched() > before


def it_stands_down_with_all_back_on_the_device():
    with headroom(256 * MIB):
        kept = [filled(32 * MIB, at) for at in range(4)]
        for _ in range(3):
            spike = [filled(32 * MIB, 9) for _ in range(12)]
            torch.cuda.synchronize()
        del spike
        for _ in range(5000):
            kept[0].add_(0)
        equal((ebbflow.torch.offloading().is_armed, ebbflow.stats().overflow_bytes), (False, 0))
        for at, tensor in enumerate(kept):
            holds(tensor, at)
            assert not torch._C._is_cow_tensor(tensor)


def a_driver_call_on_an_address_taken_long_before_reaches_the_tensor():
    def program():
        model = PROGRAMS.model()
        addresses = [model[0].weight.data_ptr()]

        def after(step):
            addresses.append(model[3 * step].weight.untyped_storage().data_ptr() + 4096 * step)
            for address in addresses:
                arguments = ctypes.c_uint64(address + 64 * step), 0, ctypes.c_size_t(64), None
                equal(ctypes.CDLL("libcuda.so.1").cuMemsetD8Async(*arguments), 0)

        return PROGRAMS.train(model, after=after)

    same_bits(program)


def a_graph_keeps_the_weights_that_it_captured():
    def program():
        model, x, graph, outputs = PROGRAMS.model(), torch.ones(8, 1024, device="cuda"), torch.cuda.CUDAGraph(), []

        def after(step):
            if step == 2:
                with torch.no_grad(), torch.cuda.graph(graph):
                    outputs.append(model[:6](x))
            if step >= 2:
                graph.replay()
                outputs.append(outputs[0].clone())

        return PROGRAMS.train(model, after=after) + outputs

    same_bits(program)


def other_streams_stall_allocate_and_share_the_weights():
    stalled, third = torch.cuda.Stream(), torch.cuda.Stream()

    def program():
        model, copies = PROGRAMS.model(), []

        def forward(x):
            stalled.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stalled):
                torch.cuda._sleep(20_000_000)
                copies.append(model[3 * len(copies)].weight.detach().sum(0))
            with torch.cuda.stream(third):
                filled(8 * MIB, 8)
            y = model(x)
            torch.cuda.current_stream().wait_stream(stalled)
            return y

        return PROGRAMS.train(model, forward) + copies

    same_bits(program)


def snapshots_and_statistics_follow_the_moves():
    before = torch.cuda.memory_allocated()
    torch.cuda.memory._record_memory_history()
    with headroom(80 * MIB) as limit, torch.profiler.profile(profile_memory=True):
        weights = PROGRAMS.plain()
        at_most(torch.cuda.memory_reserved(), limit)
        # Asking may bring it back.
        address = weights[0].data_ptr()
        blocks = [block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"]]
    torch.cuda.memory._record_memory_history(None)
    assert address in [block["address"] for block in blocks]
    del weights
    settle()
    equal((torch.cuda.memory_allocated(), ebbflow.stats().overflow_held_bytes), (before, 0))


def ddp_and_fsdp2():
    def replicated():
        return PROGRAMS.train(torch.nn.parallel.DistributedDataParallel(PROGRAMS.model(), device_ids=[0]))

    def sharded():
        model = PROGRAMS.model()
        for module in (*model[::3], model):
            fully_shard(module)
        return [weight.to_local() for weight in PROGRAMS.train(model)]

    with tempfile.TemporaryDirectory() as folder:
        device = torch.device("cuda", 0)
        dist.init_process_group("nccl", init_method=f"file://{folder}/store", rank=0, world_size=1, device_id=device)
        same_bits(replicated)
        same_bits(sharded)
        dist.destroy_process_group()


torch.use_deterministic_algorithms(True)
GROUPS = {
    "pool": [
        nothing_is_armed_while_all_fits,
        frozen_weights_are_written_back_once_and_fetched_as_far_as_they_lack,
        a_loaded_model_moves_too,
        writes_by_boxed_operators_outlast_a_move,
        a_save_outlasts_moves_in_its_middle,
        it_stands_down_with_all_back_on_the_device,
        the_first_tensor_to_overflow_comes_back_to_be_sent_from_a_busy_gpu,
        subclasses_give_their_addresses,
        no_move_lands_on_what_was_freed_under_a_side_streams_work,
        snapshots_and_statistics_follow_the_moves,
        a_driver_call_on_an_address_taken_long_before_reaches_the_tensor,
        other_streams_stall_allocate_and_share_the_weights,
        a_tensor_that_is_away_comes_back_to_be_sent,
        a_graph_keeps_the_weights_that_it_captured,
    ],
    "distributed": [ddp_and_fsdp2],
    "features": [*map(check_of, PROGRAMS.all())],
}
run_on_ebbflow(*GROUPS[sys.argv[1]])
