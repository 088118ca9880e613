"""A fast inference server for DeepSeek-V3 and R1."""

__version__ = "0.1.0"
