"""Decode on a CPU, in code that TorchInductor generates."""
