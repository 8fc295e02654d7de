"""The parts behind `ebbflow.torch`: the allocator's C++ source, its build, and PyTorch's own settings."""
