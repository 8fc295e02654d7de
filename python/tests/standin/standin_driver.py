"""Calls into the stand-in driver, as a library other than ebbflow would."""

import ctypes
import os

import pytest

MIB = 1 << 20
required = pytest.mark.skipif("EBBFLOW_STANDIN" not in os.environ, reason="run it through scripts/test-standin")


def status(name, *arguments):
    function = getattr(ctypes.CDLL("libcuda.so.1"), name)
    return function(*(ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments))


def call(name, *arguments):
    assert (code := status(name, *arguments)) == 0, f"{name} gave {code}"


def make(name, *arguments):
    made = ctypes.c_uint64()
    call(name, ctypes.byref(made), *arguments)
    return made.value


def use_device(device):
    call("cuInit", 0)
    context = make("cuDevicePrimaryCtxRetain", device)
    call("cuCtxSetCurrent", context)
    return context


def first_byte(address):
    call("cuCtxSynchronize")
    byte = ctypes.c_uint8()
    call("cuMemcpyDtoH_v2", ctypes.byref(byte), address, 1)
    return byte.value
