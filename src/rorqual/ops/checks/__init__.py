"""Every op's kernel, compared with its twin on random inputs at a model's shapes."""

from rorqual.ops.checks.trials import Check, check_ops

__all__ = ["Check", "check_ops"]
