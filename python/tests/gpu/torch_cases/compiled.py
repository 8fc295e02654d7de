"""torch.compile, with and without CUDA graphs."""

import torch
from harness import MIB, at_most, equal, filled, holds, run_on_ebbflow, settle


def graph_manager():
    """The manager of recorded graphs, once it is certain that none was skipped."""
    from torch._dynamo.utils import counters
    from torch._inductor.cudagraph_trees import get_manager

    equal(counters["inductor"]["cudagraph_skips"], 0)
    manager = get_manager(0, create_if_none_exists=False)
    assert manager is not None, "no CUDA graph was recorded"
    return manager


def recorded_graphs():
    return sum(1 + root.num_descendants() for root in graph_manager().get_roots())


def train_beside_eager(mode):
    torch.compiler.reset()
    weight = torch.nn.Parameter(torch.randn(64, 64, device="cuda") / 8)

    def loss_of(batch):
        return (batch @ weight).tanh().square().sum(1)

    compiled = torch.compile(loss_of, mode=mode)
    for _ in range(6):
        torch.compiler.cudagraph_mark_step_begin()
        batch = torch.randn(32, 64, device="cuda")
        results = []
        for function in (loss_of, compiled):
            loss = function(batch)
            loss.sum().backward()
            results.append((loss.detach().clone(), weight.grad.clone()))
            weight.grad = None
        torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)
        with torch.no_grad():
            weight -= 0.01 * results[0][1]
        torch.cuda.empty_cache()


def default_mode_matches_eager():
    from torch._dynamo.utils import counters

    train_beside_eager("default")
    at_most(1, counters["stats"]["unique_graphs"])


def reduce_overhead_records_forward_and_backward():
    train_beside_eager("reduce-overhead")
    at_most(2, recorded_graphs())


def branching(x):
    y = x * 2
    if y[0] > 0:
        return y + 1
    return y * y


def a_new_branch_restores_a_checkpoint():
    torch.compiler.reset()
    held = settle()
    compiled = torch.compile(branching, mode="reduce-overhead")
    # The second branch is first taken after the shared graph has only been replayed.
    for step, sign in enumerate([1] * 4 + [-1] * 4 + [1, -1] * 3):
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.full((32 * MIB,), sign * (step + 1.0), device="cuda")
        bystander = filled(128 * MIB, 77)
        assert torch.equal(compiled(x), branching(x)), f"step {step}"
        holds(bystander, 77)
    at_most(3, recorded_graphs())
    at_most(1, graph_manager().debug_checkpointing_counter)
    del compiled, x, bystander
    torch.compiler.reset()
    at_most(settle(), held + 96 * MIB)


if __name__ == "__main__":
    run_on_ebbflow(
        default_mode_matches_eager, reduce_overhead_records_forward_and_backward, a_new_branch_restores_a_checkpoint
    )
