"""The parts of `ebbflow.cupy` that need CuPy imported."""
