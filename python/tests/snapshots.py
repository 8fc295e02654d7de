"""Writes PyTorch snapshots for made-up programs."""

import pickle

MIB = 1 << 20
TORCH = "/env/lib/python3.12/site-packages/torch/"


def frames(*calls):
    """From "file:line:function", innermost first."""
    parts = (call.split(":", 2) for call in calls)
    return [{"filename": file, "line": int(line), "name": name} for file, line, name in parts]


class Caching:
    """Like PyTorch's allocator: a block takes a whole free segment of its pool and stream, or else a new one."""

    def __init__(self):
        self.history, self.segments, self.end = [], [], 1 << 32

    def note(self, action, address, size, stream=0, **more):
        self.history.append({"action": action, "addr": address, "size": size, "stream": stream, **more})

    def alloc(self, mib, *calls, pool=0, stream=0):
        size, key = int(mib * MIB), {"segment_pool_id": (pool, 0), "stream": stream, "blocks": []}
        fitting = [it for it in self.segments if it["total_size"] >= size and it.items() >= key.items()]
        segment = min(fitting, key=lambda it: it["total_size"], default=None)
        if segment is None:
            segment = {"address": self.end, "total_size": size, **key}
            self.end += size
            self.segments.append(segment)
            self.note("segment_alloc", segment["address"], size, stream)
        segment["blocks"] = [{"size": size, "state": "active_allocated", "frames": frames(*calls)}]
        self.note("alloc", segment["address"], size, stream, frames=frames(*calls))
        return segment

    def free(self, *segments):
        for segment in segments:
            self.note("free_completed", segment["address"], segment["blocks"].pop()["size"], segment["stream"])

    def release(self, *segments):
        for segment in segments:
            self.segments.remove(segment)
            self.note("segment_free", segment["address"], segment["total_size"], segment["stream"])

    def fail(self, mib, *calls):
        self.note("oom", 0, mib * MIB, device_free=0, frames=frames(*calls))

    def pickled(self):
        return pickle.dumps({"segments": self.segments, "device_traces": [self.history]})
