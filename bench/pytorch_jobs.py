"""Runs a workload on an allocator in a fresh process.

Importing the libraries takes longer than most workloads, so several processes import at once and then wait their turn.
"""

import gc
import importlib
import multiprocessing
import os
import signal
import traceback
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

# Name: PYTORCH_ALLOC_CONF.
ALLOCATORS = {
    "ebbflow": "",
    "default": "",
    "expandable": "expandable_segments:True",
    "cudaMallocAsync": "backend:cudaMallocAsync",
}
LIBRARIES = {
    "gpt2_train": ["transformers.models.gpt2.modeling_gpt2"],
    "lora_varlen": ["transformers.models.llama.modeling_llama", "peft"],
    "llama_generate": ["transformers.models.llama.modeling_llama"],
    "resnet_train": ["torchvision.models"],
    "vit_multiscale": ["timm"],
    "gnn_sampled": ["torch_geometric.nn"],
    "bert_streams": ["transformers.models.bert.modeling_bert"],
}
HUNG_AFTER_SECONDS = 120
OUT_OF_MEMORY = "out of memory"
SPAWN = multiprocessing.get_context("spawn")


@dataclass(frozen=True)
class Job:
    workload: str
    allocator: str
    repeats: int = 1
    # A timed job has the GPU to itself.
    timed: bool = False
    limit: int | None = None


@dataclass
class Repeat:
    """One run of a workload. The peaks cover the process so far."""

    values: list[float]
    seconds: list[float]
    live: int
    held: int
    pages_remapped: int


@dataclass
class Result:
    job: Job
    repeats: list[Repeat] = field(default_factory=list)
    error: str | None = None
    machine: str = ""


def select_allocator(allocator: str) -> None:
    os.environ.pop("PYTORCH_CUDA_ALLOC_CONF", None)
    os.environ["PYTORCH_ALLOC_CONF"] = ALLOCATORS[allocator]
    # Many processes share the cores.
    os.environ["OMP_NUM_THREADS"] = "1"
    if allocator == "ebbflow":
        importlib.import_module("ebbflow").torch.install()


def prepare(allocator: str, workload: str) -> None:
    """Selects the allocator and imports what the workload needs."""
    select_allocator(allocator)
    for name in ("workloads", "torch._dynamo", *LIBRARIES[workload]):
        importlib.import_module(name)
    # Spares the timed steps a pause to scan the libraries' objects.
    gc.freeze()


def measure(result: Result) -> None:
    """Adds each repeat as it ends. The cache is not emptied between them."""
    import torch
    import workloads

    job = result.job
    pool = importlib.import_module("ebbflow") if job.allocator == "ebbflow" else None
    torch.cuda.init()
    result.machine = f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
    backend = torch.cuda.get_allocator_backend()
    if backend != ("native" if job.allocator in ("default", "expandable") else job.allocator):
        raise RuntimeError(f"PyTorch is using the {backend} allocator")
    if job.limit and pool:
        pool.set_limit(job.limit)
    elif job.limit:
        torch.cuda.set_per_process_memory_fraction(job.limit / torch.cuda.mem_get_info()[1])
    remapped = 0
    for _ in range(job.repeats):
        try:
            values, seconds = workloads.run(workloads.WORKLOADS[job.workload])
        except torch.OutOfMemoryError:
            result.error = OUT_OF_MEMORY
            return
        torch.cuda.synchronize()
        stats = torch.cuda.memory_stats()
        repeat = Repeat(values, seconds, stats.get("requested_bytes.all.peak", 0), stats["reserved_bytes.all.peak"], 0)
        if pool:
            own = pool.stats()
            repeat.held = max(repeat.held, own.peak_held_bytes)
            repeat.pages_remapped, remapped = own.pages_remapped - remapped, own.pages_remapped
        result.repeats.append(repeat)
        # A model in a reference cycle would otherwise be live during the next repeat.
        gc.collect()


def serve(allocator: str, workload: str, pipe: Connection) -> None:
    """Imports, says so, runs one job and ends the process."""
    prepare(allocator, workload)
    pipe.send("ready")
    try:
        result = Result(pipe.recv())
    except EOFError:  # It was a spare.
        os._exit(0)
    signal.alarm(HUNG_AFTER_SECONDS)
    try:
        measure(result)
    except Exception as error:
        traceback.print_exc()
        result.error = repr(error)
    pipe.send(result)
    os._exit(0)


class Worker:
    """A process for one job, which starts importing at once."""

    def __init__(self, allocator: str, workload: str) -> None:
        self.pipe, far_end = SPAWN.Pipe()
        self.process = SPAWN.Process(target=serve, args=(allocator, workload, far_end), daemon=True)
        self.process.start()
        far_end.close()

    def wait(self) -> None:
        """Waits until the imports are done, or have failed."""
        self.pipe.poll(None)

    def run(self, job: Job) -> Result:
        """Returns once the process, and so its GPU memory, is gone."""
        try:
            self.pipe.recv()
            self.pipe.send(job)
            result: Result | None = self.pipe.recv()
        except EOFError:
            result = None
        self.process.join()
        return result or Result(job, error=f"died with status {self.process.exitcode}")
