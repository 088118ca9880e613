"""Each op in plain PyTorch: the CPU back end, and what the kernels are tested against."""
