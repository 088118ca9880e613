"""Each op in plain PyTorch: the CPU back end, and the definition that kernels are tested against."""
