"""Loading data in workers, and a trainer that finds its own batch size."""

import math
import tempfile

import torch
from harness import GIB, MIB, equal, filled, headroom, holds, run_on_ebbflow


def workers_fork_after_cuda_has_started():
    kept = filled(64 * MIB, 7)
    rows = torch.arange(64 * 256).view(64, 256)
    loader = torch.utils.data.DataLoader(
        rows, batch_size=8, num_workers=2, pin_memory=True, multiprocessing_context="fork", timeout=60
    )
    for _ in range(2):
        batches = []
        for batch in loader:
            assert batch.is_pinned()
            batches.append(batch.cuda(non_blocking=True))
        assert torch.equal(torch.cat(batches).cpu(), rows)
    holds(kept, 7)


def the_trainer_finds_a_batch_size_under_a_limit():
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    model = GPT2LMHeadModel(GPT2Config(n_embd=32, n_layer=1, n_head=2, n_positions=128, use_cache=False))
    sizes = []
    model.lm_head.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(50000, (256, 128))]
    # At the first size, each of the three or so copies of the logits takes 1.2 GiB.
    with headroom(2 * GIB), tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            output_dir=folder,
            per_device_train_batch_size=48,
            auto_find_batch_size=True,
            max_steps=2,
            report_to="none",
            save_strategy="no",
            disable_tqdm=True,
        )
        result = Trainer(model=model, args=arguments, train_dataset=data).train()
    equal(result.global_step, 2)
    assert math.isfinite(result.training_loss)
    assert sizes[0] == 48 > sizes[-1], sizes


if __name__ == "__main__":
    run_on_ebbflow(workers_fork_after_cuda_has_started, the_trainer_finds_a_batch_size_under_a_limit)
