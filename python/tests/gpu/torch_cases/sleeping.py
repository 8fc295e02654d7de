"""Tags, sleep and wake."""

import threading

import ebbflow
import torch
from harness import GIB, MIB, at_most, equal, filled, holds, raises, run_on_ebbflow, settle


def capture(step):
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph):
        output = step()
    return graph, output


def the_first_products_leave_no_workspace_in_a_tag():
    with ebbflow.tag("first"):
        layer = torch.nn.Linear(256, 256, device="cuda")
        layer(torch.ones(64, 256, device="cuda")).sum().backward()
    at_most(ebbflow.tags()["first"].held_bytes, 4 * MIB)
    del layer
    ebbflow.sleep("first")
    equal(ebbflow.tags()["first"].asleep_bytes, 0)
    ones = torch.ones(64, 8192, device="cuda")
    holds(torch.addmm(ones[0, :64], ones, ones.T), 8193)
    ebbflow.wake()


def a_module_loses_its_parameters_and_keeps_the_rest():
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, device="cuda") for _ in range(4)))
    model.register_buffer("scale", torch.rand(2048, device="cuda"), persistent=False)
    model.shift = torch.rand(2048, device="cuda")
    weights = {name: value.cpu() for name, value in model.state_dict().items()}
    with torch.no_grad():
        expected = model(model.scale) + model.shift
        ebbflow.tag_parameters(model, "parameters")
        at_most(64 * MIB, ebbflow.tags()["parameters"].held_bytes)
        ebbflow.sleep()
        equal(ebbflow.tags()["parameters"].saved_bytes, 0)
        ebbflow.wake()
        holds(model[0].weight, 0)
        model.load_state_dict(weights)
        assert expected.equal(model(model.scale) + model.shift)


def a_model_and_its_graph_come_back():
    with ebbflow.tag("weights"):
        model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, device="cuda") for _ in range(8)))
    with ebbflow.tag("cache", keep=False):
        cache = filled(GIB, 7)
    source = torch.randn(64, 2048, device="cuda")
    with torch.no_grad():
        graph, output = capture(lambda: model(source))
    graph.replay()
    expected, allocated = output.cpu(), torch.cuda.memory_allocated()

    ebbflow.sleep()
    equal((torch.cuda.memory_reserved(), torch.cuda.memory_allocated()), (0, allocated))
    assert torch.cuda.memory_summary() and torch.cuda.memory_snapshot()
    torch.cuda.empty_cache()
    with raises(RuntimeError, "asleep", "ebbflow.wake"):
        filled(MIB, 1)
    ebbflow.set_limit(GIB // 2)
    with raises(ebbflow.OutOfMemoryError, "limit"):
        ebbflow.wake()
    ebbflow.set_limit(None)
    ebbflow.wake()

    holds(cache, 0)
    assert torch.equal(output.cpu(), expected)
    output.zero_()
    graph.replay()
    assert torch.equal(output.cpu(), expected)


def a_graph_and_a_private_pool_join_the_tag_that_they_are_made_in():
    source, before = filled(64 * MIB, 1), settle()
    with ebbflow.tag("graphs", keep=False):
        graph, output = capture(lambda: (source + 1) * 3)
        pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(pool):
            private = filled(32 * MIB, 5)
    ebbflow.sleep("graphs")
    at_most(settle(), before)
    holds(source + 1, 2)
    ebbflow.wake("graphs")
    holds(private, 0)
    graph.replay()
    holds(output, 6)


def gradients_are_in_the_tag_of_their_backward_pass():
    weight = torch.ones(16 * MIB, device="cuda", requires_grad=True)
    loss = (weight * weight).sum()
    with ebbflow.tag("gradients"):
        loss.backward()
    assert torch.autograd.is_multithreading_enabled()
    ebbflow.sleep("gradients")
    at_most(weight.nbytes, ebbflow.tags()["gradients"].saved_bytes)
    ebbflow.wake()
    holds(weight.grad, 2)


def other_threads_run_while_a_sleep_waits_for_queued_work():
    tensor = filled(256 * MIB, 1)
    tensor.add_(1)
    side, queued = torch.cuda.Stream(), torch.cuda.Event()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(2_000_000_000)
        tensor.add_(1)
        queued.record()
    sleeper = threading.Thread(target=ebbflow.sleep)
    sleeper.start()
    sleeper.join(0.1)
    was_waiting = not queued.query()
    sleeper.join()
    equal(torch.cuda.memory_reserved(), 0)
    ebbflow.wake()
    assert was_waiting
    holds(tensor, 3)


def a_capture_can_begin_while_the_host_copy_is_being_unpinned():
    tensor, side = filled(4 * GIB, 1), torch.cuda.Stream()
    for _ in range(2):
        ebbflow.sleep()
        ebbflow.wake()
        with torch.cuda.stream(side):
            for _ in range(20):
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin()
                for _ in range(100):
                    head = tensor[:MIB] + 1
                graph.capture_end()
                graph.replay()
                holds(head, 2)


def the_process_can_exit_straight_after_a_wake():
    tensor = filled(4 * GIB, 1)
    ebbflow.sleep()
    ebbflow.wake()
    holds(tensor, 1)


def cupy_and_numba_arrays_sleep_too():
    ebbflow.install()
    import cupy
    import numpy
    from numba import cuda

    ramp, stream = numpy.arange(MIB, dtype="f4"), cupy.cuda.Stream(non_blocking=True)
    with ebbflow.tag("arrays"):
        settle()
        untagged = ebbflow.tags()[ebbflow.UNTAGGED].held_bytes
        ours, theirs = cupy.asarray(ramp), cuda.to_device(ramp)
        ours + ours
        cupy.cuda.Device().synchronize()
        with ebbflow.cupy.capture(stream) as graph:
            doubled = ours + ours
    equal(ebbflow.tags()[ebbflow.UNTAGGED].held_bytes, untagged)
    ebbflow.sleep("arrays")
    equal(ebbflow.tags()["arrays"].held_bytes, 0)
    at_most(3 * ramp.nbytes, ebbflow.tags()["arrays"].saved_bytes)
    ebbflow.wake("arrays")
    graph.launch(stream)
    stream.synchronize()
    assert (doubled.get() == 2 * ramp).all() and (theirs.copy_to_host() == ramp).all()


if __name__ == "__main__":
    run_on_ebbflow(
        the_first_products_leave_no_workspace_in_a_tag,
        a_module_loses_its_parameters_and_keeps_the_rest,
        a_model_and_its_graph_come_back,
        a_graph_and_a_private_pool_join_the_tag_that_they_are_made_in,
        gradients_are_in_the_tag_of_their_backward_pass,
        other_threads_run_while_a_sleep_waits_for_queued_work,
        a_capture_can_begin_while_the_host_copy_is_being_unpinned,
        cupy_and_numba_arrays_sleep_too,
        the_process_can_exit_straight_after_a_wake,
    )
