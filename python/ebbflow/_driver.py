"""Asks what the CUDA driver is doing, without loading or starting it."""

import ctypes
import os


def devices_with_context() -> list[int] | None:
    """The devices whose primary context exists, or None if nothing has started CUDA. Does not block."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return None
    count = ctypes.c_int()
    if driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return None

    def is_active(device: int) -> bool:
        flags, active = ctypes.c_uint(), ctypes.c_int()
        status = driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
        return bool(status == 0 and active.value)

    return [device for device in range(count.value) if is_active(device)]


def device_of(address: int) -> int | None:
    """The device that an address belongs to, or None if CUDA does not know it. Does not block."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return None
    device, device_ordinal_attribute = ctypes.c_int(-1), 9
    status = driver.cuPointerGetAttribute(ctypes.byref(device), device_ordinal_attribute, ctypes.c_uint64(address))
    return device.value if status == 0 and device.value >= 0 else None
