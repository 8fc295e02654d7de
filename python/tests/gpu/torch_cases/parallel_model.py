"""Compares a model wrapped for distributed training with the same model unwrapped."""

import copy

import torch


def losses(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    values = []
    for batch in batches:
        loss = (model(batch) - 1).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        values.append(loss.item())
    return values


def check_training(wrap):
    plain = torch.nn.Sequential(torch.nn.Linear(512, 2048), torch.nn.Tanh(), torch.nn.Linear(2048, 512)).cuda()
    wrapped = wrap(copy.deepcopy(plain))
    batches = torch.randn(5, 64, 512, device="cuda")
    torch.testing.assert_close(losses(wrapped, batches), losses(plain, batches), atol=1e-5, rtol=1e-4)
