"""Real PyTorch workloads for judging an allocator end to end. Random weights, no downloads.

    python workloads.py NAME                  # one JSON line: losses, step times, peak memory
    python workloads.py NAME --trace OUT.csv.gz   # also record the requests as an RMM log

Each workload is a generator that yields one number (a loss or a checksum) per step.
To run one on another allocator, install it first, then call `run(WORKLOADS[name])`.
Needs torch, torchvision, transformers, peft, timm and torch_geometric.
"""

import argparse
import datetime
import gzip
import json
import random
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

Workload = Callable[[], Iterator[float]]

BF16 = {"device_type": "cuda", "dtype": torch.bfloat16}


def tokens(vocab: int, *shape: int) -> Any:
    return torch.randint(5, vocab, shape, device="cuda")


def descend(optimizer: Any, loss: Any) -> float:
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return float(loss.item())


def llama(layers: int) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=32000,
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
    )
    with torch.device("cuda"):
        return LlamaForCausalLM(config).bfloat16()


def gpt2_train() -> Iterator[float]:
    """Fixed shapes: the case a caching allocator is built for."""
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("cuda"):
        model = GPT2LMHeadModel(GPT2Config(use_cache=False)).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for _ in range(8):
        x = tokens(50000, 8, 1024)
        with torch.autocast(**BF16):
            loss = model(x, labels=x).loss
        yield descend(optimizer, loss)


def lora_varlen() -> Iterator[float]:
    """Fine-tuning with recomputation on batches of varying length."""
    from peft import LoraConfig, get_peft_model

    model = llama(8)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = get_peft_model(model, LoraConfig(r=16, target_modules=["q_proj", "v_proj"])).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4)
    for _ in range(24):
        x = tokens(32000, 8, random.randint(200, 2048))
        yield descend(optimizer, model(x, labels=x, use_cache=False).loss)


def llama_generate() -> Iterator[float]:
    """Decoding with a key-value cache that grows by one token a step."""
    model = llama(8).eval()
    for _ in range(3):
        x = tokens(32000, random.choice([32, 48, 64]), random.randint(300, 1200))
        out = model.generate(
            x, attention_mask=torch.ones_like(x), do_sample=False, min_new_tokens=40, max_new_tokens=40, pad_token_id=0
        )
        yield out.sum().item()


def resnet_train() -> Iterator[float]:
    """cuDNN autotuning: huge workspaces come and go in the first step."""
    from torchvision.models import resnet50

    torch.backends.cudnn.benchmark = True
    model = resnet50().cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for _ in range(8):
        with torch.autocast(**BF16):
            logits = model(torch.randn(128, 3, 224, 224, device="cuda"))
        yield descend(optimizer, F.cross_entropy(logits, tokens(1000, 128)))


def vit_multiscale() -> Iterator[float]:
    """Every activation changes size at every step."""
    import timm

    model = timm.create_model("vit_base_patch16_224", dynamic_img_size=True).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for _ in range(24):
        h, w = (16 * random.randint(10, 28) for _ in range(2))
        with torch.autocast(**BF16):
            logits = model(torch.randn(48, 3, h, w, device="cuda"))
        yield descend(optimizer, F.cross_entropy(logits, tokens(1000, 48)))


def gnn_sampled() -> Iterator[float]:
    """Sampled subgraphs: few, large buffers that never repeat a size."""
    from torch_geometric.nn import GAT

    model = GAT(128, 256, num_layers=3, out_channels=47, heads=4).cuda()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(40):
        nodes = random.randint(30_000, 160_000)
        edges = tokens(nodes, 2, int(nodes * random.uniform(6, 14)))
        logits = model(torch.randn(nodes, 128, device="cuda"), edges)
        yield descend(optimizer, F.cross_entropy(logits, tokens(47, nodes)))


def bert_streams() -> Iterator[float]:
    """A server that rotates requests over eight streams, two in flight."""
    from transformers import BertConfig, BertModel

    with torch.device("cuda"):
        model = BertModel(BertConfig()).half().eval()
    torch.cuda.synchronize()
    streams, pending = [torch.cuda.Stream() for _ in range(8)], []
    for request in range(96):
        stream = streams[request % 8]
        with torch.cuda.stream(stream), torch.no_grad():
            x = tokens(30000, random.randint(8, 256), random.randint(32, 512))
            pending.append((stream, model(x).pooler_output))
        if len(pending) == 2:
            stream, pooled = pending.pop(0)
            with torch.cuda.stream(stream):
                checksum = pooled.float().sum().item()
            yield checksum


WORKLOADS: dict[str, Workload] = {
    f.__name__: f
    for f in (
        gpt2_train,
        lora_varlen,
        llama_generate,
        resnet_train,
        vit_multiscale,
        gnn_sampled,
        bert_streams,
    )
}


def run(workload: Workload) -> tuple[list[float], list[float]]:
    """Returns each step's value and seconds; the first step includes building the model."""
    random.seed(1)
    torch.manual_seed(1)
    values, seconds, start = [], [], time.perf_counter()
    for value in workload():
        values.append(value)
        seconds.append(time.perf_counter() - start)
        start = time.perf_counter()
    return values, seconds


def write_rmm_log(path: str) -> None:
    actions = {"alloc": "allocate", "free_completed": "free"}
    events = [e for e in torch.cuda.memory._snapshot()["device_traces"][0] if e["action"] in actions]
    with gzip.open(path, "wt") as log:
        log.write("Thread,Time,Action,Pointer,Size,Stream\n")
        for e in events:
            at = datetime.datetime.min + datetime.timedelta(microseconds=e["time_us"] - events[0]["time_us"])
            log.write(f"1,{at:%H:%M:%S.%f},{actions[e['action']]},{e['addr']:#x},{e['size']},{e['stream']:#x}\n")


def main(workloads: dict[str, Workload]) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("name", choices=workloads)
    parser.add_argument("--trace")
    args = parser.parse_args()
    if args.trace:
        torch.cuda.memory._record_memory_history(context=None, stacks="python", max_entries=5_000_000)
    values, seconds = run(workloads[args.name])
    if args.trace:
        write_rmm_log(args.trace)
    stats = torch.cuda.memory_stats()
    print(
        json.dumps(
            {
                "name": args.name,
                "last_value": values[-1],
                "seconds_after_first_step": round(sum(seconds[1:]), 3),
                "peak_requested_mib": stats.get("requested_bytes.all.peak", 0) >> 20,
                "peak_reserved_mib": stats["reserved_bytes.all.peak"] >> 20,
            }
        )
    )


if __name__ == "__main__":
    main(WORKLOADS)
