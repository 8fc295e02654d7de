"""Trains a small transformer on three shapes, and prints its loss, step time and memory as JSON.

The argument is a file to lock while timing, so that runs can start together and still time alone.
"""

import ctypes
import fcntl
import json
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

WIDTH, HEADS, LAYERS = 1024, 16, 4
SHAPES = [(16, 512), (12, 1024), (8, 1536)]
RESERVED_PEAK = 6


def layer(x: jax.Array, weights: list[jax.Array]) -> tuple[jax.Array, None]:
    attend, up, down = weights
    q, k, v = jnp.split((jax.nn.standardize(x) @ attend).reshape(*x.shape[:2], HEADS, -1), 3, axis=-1)
    scores = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 8)
    x += jnp.einsum("bhqk,bkhd->bqhd", scores, v).reshape(x.shape)
    return x + jax.nn.gelu(jax.nn.standardize(x) @ up) @ down, None


@jax.jit  # type: ignore[untyped-decorator]
def step(weights: list[jax.Array], x: jax.Array) -> tuple[list[jax.Array], jax.Array]:
    loss, slopes = jax.value_and_grad(lambda weights: jnp.mean(jax.lax.scan(layer, x, weights)[0] ** 2))(weights)
    return [weight - 0.01 * slope for weight, slope in zip(weights, slopes, strict=True)], loss


def memory() -> dict[str, int]:
    """The peak that each kind of allocator says it has held. Those that are not in use give 0."""
    import ebbflow

    driver, pool, reserved = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    assert driver.cuDeviceGetDefaultMemPool(ctypes.byref(pool), 0) == 0
    assert driver.cuMemPoolGetAttribute(pool, RESERVED_PEAK, ctypes.byref(reserved)) == 0
    own = jax.devices()[0].memory_stats() or {}
    return {
        "default": own.get("peak_pool_bytes", 0),
        "cuda_async": reserved.value,
        "preload": ebbflow.stats().peak_held_bytes,
    }


def main() -> None:
    random = np.random.default_rng(0)
    sizes = [(WIDTH, 3 * WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]
    weights = [jax.device_put(random.standard_normal((LAYERS, *size), np.float32) * 0.02) for size in sizes]
    batches = [jax.device_put(random.standard_normal((*shape, WIDTH), np.float32)) for shape in SHAPES]
    loss: jax.Array = None

    def one_round() -> float:
        nonlocal weights, loss
        start = time.perf_counter()
        for batch in batches:
            weights, loss = step(weights, batch)
            loss.block_until_ready()
        return (time.perf_counter() - start) / len(batches) * 1000

    one_round()
    with open(sys.argv[1], "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        best = min(one_round() for _ in range(6))
    print(json.dumps({"loss": float(loss), "step_ms": best, "held": memory()}))


if __name__ == "__main__":
    main()
