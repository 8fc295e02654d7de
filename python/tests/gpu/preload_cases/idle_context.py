"""A context's memory goes back after its last release, and no other context is made for that."""

import ctypes
import time

import ebbflow
from raw_driver import MIB, call, fill, has, make, start

for turn in range(2):
    start()
    block = make("cuMemAlloc_v2", 160 * MIB)
    fill(block, 160 * MIB, turn)
    assert has(block, 160 * MIB, turn)
    call("cuDevicePrimaryCtxRelease_v2", 0)
    deadline = time.monotonic() + 20
    while ebbflow.stats().held_bytes > 0:
        assert time.monotonic() < deadline, ebbflow.stats()
        time.sleep(0.05)
    call("cuDevicePrimaryCtxGetState", 0, ctypes.byref(ctypes.c_uint()), ctypes.byref(is_active := ctypes.c_int()))
    assert not is_active
