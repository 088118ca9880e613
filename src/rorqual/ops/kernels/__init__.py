"""Each op in Triton, for NVIDIA and AMD GPUs."""
