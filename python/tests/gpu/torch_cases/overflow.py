"""What does not fit goes to the host, and results stay the same."""

import ebbflow
from harness import GIB, MIB, at_most, equal, filled, headroom, holds, raises, run_on_ebbflow, settle


def on_host():
    return ebbflow.stats().overflow_bytes


def a_tensor_larger_than_the_limit_is_an_ordinary_tensor():
    import torch

    with headroom(256 * MIB) as limit:
        large = filled(GIB, 3)
        assert 768 * MIB <= on_host() <= 800 * MIB, on_host()
        holds(large.add_(1), 4)
        equal(large[-MIB:].cpu().sum().item(), 4 * MIB)
        large.copy_(torch.full((GIB,), 5, dtype=torch.uint8))
        holds(torch.from_dlpack(large), 5)
        at_most(torch.cuda.memory_reserved(), limit)
        torch.cuda.memory_snapshot()
        with raises(torch.OutOfMemoryError, "Tried to allocate", "On the host it holds"):
            filled(6 * GIB, 0)
        del large
        small = filled(128 * MIB, 1)
        equal((on_host(), small.is_cuda), (0, True))


def train(disturb):
    import torch

    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    layers = [layer for _ in range(6) for layer in (torch.nn.Linear(1024, 1024), torch.nn.GELU())]
    model = torch.nn.Sequential(*layers).cuda()
    optimizer, others = torch.optim.AdamW(model.parameters()), [torch.cuda.Stream() for _ in range(2)]
    for rows in (8192, 12000, 4096, 16384):
        if disturb:
            with torch.cuda.stream(others[0]):
                torch.cuda._sleep(50_000_000)
                filled(40 * MIB, 7)
            with torch.cuda.stream(others[1]):
                filled(60 * MIB, 8)
        model(torch.randn(rows, 1024, device="cuda")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [parameter.detach().cpu() for parameter in model.parameters()]


def training_gives_the_same_bits_beside_a_stalled_stream():
    resident = train(disturb=False)
    with headroom(400 * MIB):
        overflowed = train(disturb=True)
        assert ebbflow.stats().overflow_held_bytes > 200 * MIB
    assert all(one.equal(other) for one, other in zip(resident, overflowed, strict=True))


def a_graph_replays_on_host_pages():
    import torch

    source, graph = filled(1, 1), torch.cuda.CUDAGraph()
    with headroom(64 * MIB):
        with torch.cuda.graph(graph):
            result = source.expand(256 * MIB) + 1
        assert on_host() > 0
        source.fill_(8)
        graph.replay()
        holds(result, 9)


def sending_a_tensor_on_the_host_is_refused_by_name():
    import torch.multiprocessing.reductions

    with headroom(64 * MIB), raises(RuntimeError, "overflowed"):
        torch.multiprocessing.reductions.reduce_tensor(filled(256 * MIB, 1))


def emptying_the_cache_gives_the_host_pages_back():
    settle()
    equal(ebbflow.stats().overflow_held_bytes, 0)


run_on_ebbflow(
    a_tensor_larger_than_the_limit_is_an_ordinary_tensor,
    training_gives_the_same_bits_beside_a_stalled_stream,
    a_graph_replays_on_host_pages,
    sending_a_tensor_on_the_host_is_refused_by_name,
    emptying_the_cache_gives_the_host_pages_back,
)
