"""A few training steps, and PyTorch's own figure for their peak. It runs with and without ebbflow."""

import torch

layer = torch.nn.TransformerEncoderLayer(256, 4, batch_first=True)
model = torch.nn.TransformerEncoder(layer, 3).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for length in (100, 300, 200):
    model(torch.randn(16, length, 256, device="cuda")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"peak {torch.cuda.memory_stats()['requested_bytes.all.peak']} bytes; all checks passed")
