"""Writes the first inputs of a fuzz target into a folder: `seeds.py TARGET FOLDER`."""

import gzip
import pickle
import random
import sys
from pathlib import Path

MIB = 1 << 20


def config() -> list[bytes]:
    return [
        b"\x03limit=16GiB,headroom=5%,reserve=1.5MB,max_idle=none",
        b"\x02mode=chunks, spill=off, debug=true, limit=80%",
        b"\x07mode=off,record=a\\,b.csv,sites=yes,overwrite=0",
        b"\x13mode=pages,reserve=100%,max_idle=18446744073709551615,headroom=16777215t",
    ]


def log() -> list[bytes]:
    rows = (
        "Thread,Time,Action,Pointer,Size,Stream\n"
        "7,11:43:47.366647,allocate,0x10,8,0\n"
        "7,11:43:47.400000,allocate,0x20,24000000,0x5a\n"
        "8,23:59:59.999999,allocate failure,(nil),70,0\n"
        "8,00:00:00.000001,free,0x10,8,0x5a\n"
    )
    notes = (
        "\febbflow-notes\t1\ndevice\tcuda:0\t99\t50\ntag\t1\tk\\tv\nsite\t1\ta.py\t3\tf\tb.py\t4\tg\n"
        "row\t1\t16\t8\t1\t1\nheld\t1\t40\nrow\t2\t32\t24000000\t0\t1\nrow\t3\t0\t70\t1\t0\n"
        "account\t3\tlimit\t40\t17\t3\t20\t0\t0\t20\t50\t0\t59\n"
    )
    saved = '\ufeff"Action";"Pointer";"Size"\r\n"allocate";"0x10";"2.4E+07"\r\nfree;16;\r\n'
    return [(rows + notes).encode(), gzip.compress(rows.encode()), saved.encode(), saved.encode("utf-16-le")]


def pool() -> list[bytes]:
    return [random.Random(seed).randbytes(20 + 2 * seed) for seed in range(200)]


def snapshot() -> list[bytes]:
    frames = [{"filename": "train.py", "line": 3, "name": "step"}, {"filename": "??", "line": 0, "name": "malloc"}]
    blocks = [
        {"address": 2 * MIB, "size": MIB, "requested_size": 999_999, "state": "active_allocated", "frames": frames},
        {"size": MIB, "state": "inactive"},
    ]

    def taken(expandable: bool) -> dict[str, object]:
        grow, shrink = ("segment_map", "segment_unmap") if expandable else ("segment_alloc", "segment_free")
        history = [(grow, 8, 4), ("alloc", 8, 3), ("oom", 0, 9), ("free_requested", 8, 3), ("free_completed", 8, 3)]
        history += [(shrink, 8, 4), ("free_completed", 3, 1), ("alloc", 2, 1)]
        entries = [
            {"action": action, "addr": at * MIB, "size": size * MIB, "stream": 0, "time_us": time, "frames": frames}
            for time, (action, at, size) in enumerate(history)
        ]
        entries[1]["user_metadata"], entries[2]["device_free"] = "weights", MIB
        segment = {"device": 1, "address": 2 * MIB, "total_size": 2 * MIB, "stream": 0, "blocks": blocks}
        segment |= {"segment_pool_id": (0, int(expandable)), "is_expandable": expandable}
        return {"segments": [segment], "device_traces": [[], entries], "other": [1.5, None, -1, b"x", 1 << 70]}

    snapshots = [taken(False), taken(True), taken(False)["segments"]]
    return [pickle.dumps(each, protocol) for each in snapshots for protocol in (2, 4)]


if __name__ == "__main__":
    target, folder = sys.argv[1:]
    for number, seed in enumerate({"config": config, "log": log, "pool": pool, "snapshot": snapshot}[target]()):
        Path(folder, f"seed-{number}").write_bytes(seed)
