"""The arithmetic. Every op has a PyTorch twin and a GPU kernel; only this package knows vendors."""
