"""What ebbflow does with PyTorch's modules and tensors, as far as it needs no GPU."""

import traceback

import ebbflow
import pytest
from ebbflow import _parameters
from ebbflow._holders import Holders

torch = pytest.importorskip("torch")


def tied_model():
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64), torch.nn.Linear(32, 64))
    model[1].weight = model[0].weight
    model[2].weight.data = model[0].weight.data.t()[:, 32:]
    model.register_buffer("row", model[0].weight.data[3], persistent=False)
    model.register_buffer("mask", torch.ones(64), persistent=False)
    return model


def test_moved_parameters_keep_their_values_ties_and_identity():
    model = tied_model()
    before = {name: (each, each.data_ptr(), each.clone()) for name, each in model.named_parameters()}
    mask = model.mask.data_ptr()
    for tensors in _parameters.sharing_storage(model.parameters(), model.buffers()):
        _parameters.move_to(tensors[0].untyped_storage().clone(), tensors)
    for name, each in model.named_parameters():
        assert each is before[name][0] and each.data_ptr() != before[name][1] and each.equal(before[name][2])
    model[1].weight.data.fill_(5)
    assert (model[2].weight == 5).all() and (model.row == 5).all() and model.mask.data_ptr() == mask


def test_a_module_on_the_host_is_refused():
    with pytest.raises(ValueError, match="no parameter on a GPU"):
        ebbflow.tag_parameters(tied_model(), "weights")


class PagedCache:
    def __init__(self):
        self.layers = [(torch.ones(100), torch.ones(100))]


def test_holders_are_found_by_kind():
    model, cache = torch.nn.Linear(64, 32), PagedCache()
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model(torch.ones(64)).sum().backward()
    optimizer.step()

    def fail():
        logits = model(torch.ones(10, 64))
        raise MemoryError(logits.shape, len(cache.layers))

    with pytest.raises(MemoryError) as raised:
        fail()
    holders = Holders("cpu")
    holders.find([frame for frame, _ in traceback.walk_tb(raised.tb)])
    size = 4 * 65 * 32
    assert holders.bytes["weights", "the weights of Linear"] == size
    assert holders.bytes["gradients", "the gradients of Linear"] == size
    assert holders.bytes["optimizer", "the state of SGD"] == size
    assert holders.bytes["caches", "PagedCache"] == 800
    assert [size for (kind, _), size in holders.bytes.items() if kind == "logits"] == [4 * 320]
