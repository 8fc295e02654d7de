"""Runs a workload on an allocator in a fresh process.

Importing the libraries takes longer than most workloads, so a parent imports them once and forks for each job.
There is one parent per allocator, because PyTorch picks its backend when it is imported.
"""

import ctypes
import gc
import importlib
import multiprocessing
import os
import signal
import threading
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
CUDA_ERROR_NOT_INITIALIZED = 3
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


def prepare(allocator: str, workloads: list[str]) -> None:
    """Selects the allocator and imports what the workloads need."""
    os.environ.pop("PYTORCH_CUDA_ALLOC_CONF", None)
    os.environ["PYTORCH_ALLOC_CONF"] = ALLOCATORS[allocator]
    # Otherwise torch.cuda.is_available(), which some imports call, starts the driver.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    # OpenMP's threads do not survive a fork.
    os.environ["OMP_NUM_THREADS"] = "1"
    if allocator == "ebbflow":
        importlib.import_module("ebbflow").torch.install()
    for name in ("workloads", "torch._dynamo", *(name for workload in workloads for name in LIBRARIES[workload])):
        try:
            importlib.import_module(name)
        except ImportError as error:
            print(f"{allocator}: cannot import {name}: {error}", flush=True)
    # Spares each child a copy of the libraries' objects, and a pause to scan them.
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


def run_in_fork(job: Job, reply: Connection) -> None:
    """Sends the result, if the child lives to give one, then its exit status once its GPU memory is gone."""
    child = os.fork()
    if child == 0:
        signal.alarm(HUNG_AFTER_SECONDS)
        run_here(job, reply)
    reply.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def run_here(job: Job, reply: Connection) -> None:
    """Sends the result and ends the process."""
    result = Result(job)
    try:
        measure(result)
    except Exception as error:
        traceback.print_exc()
        result.error = repr(error)
    reply.send(result)
    os._exit(0)


def run_unforked(job: Job, reply: Connection) -> None:
    """The slow way, for when an import starts CUDA."""
    prepare(job.allocator, [job.workload])
    signal.alarm(HUNG_AFTER_SECONDS)
    run_here(job, reply)


def cuda_has_started() -> bool:
    status: int = ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p()))
    return status != CUDA_ERROR_NOT_INITIALIZED


def serve(allocator: str, workloads: list[str], requests: Connection) -> None:
    """The parent's loop. It has no threads, so each job gets a process to wait for it."""
    prepare(allocator, workloads)
    if cuda_has_started():
        return
    requests.send("ready")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        try:
            job, reply = requests.recv()
        except EOFError:
            os._exit(0)
        if os.fork() == 0:
            try:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                run_in_fork(job, reply)
            finally:
                os._exit(0)
        reply.close()


class Parent:
    """Starts importing at once. After `wait`, any thread may call `run`."""

    def __init__(self, allocator: str, workloads: list[str]) -> None:
        self.requests, far_end = SPAWN.Pipe()
        self.lock = threading.Lock()
        self.forks = False
        SPAWN.Process(target=serve, args=(allocator, workloads, far_end), daemon=True).start()
        far_end.close()

    def wait(self) -> bool:
        """Waits for the imports, and says whether jobs can be forked."""
        try:
            self.forks = self.requests.recv() == "ready"
        except EOFError:
            self.forks = False
        return self.forks

    def run(self, job: Job) -> Result:
        replies, far_end = SPAWN.Pipe(duplex=False)
        process = None
        if self.forks:
            with self.lock:
                self.requests.send((job, far_end))
        else:
            process = SPAWN.Process(target=run_unforked, args=(job, far_end), daemon=True)
            process.start()
        far_end.close()
        messages = []
        try:
            while True:
                messages.append(replies.recv())
        except EOFError:
            replies.close()
        if process:
            process.join()
            messages.append(process.exitcode)
        return messages[0] if messages and isinstance(messages[0], Result) else Result(job, error=f"died: {messages}")
