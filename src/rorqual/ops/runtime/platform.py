"""What differs from one kind of device to the next."""

import os
import re
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from rorqual.config.gpus import ARCHITECTURES
from rorqual.errors import ConfigError

# "portable" keeps to the kernels that all GPUs share. "sm80" takes the A100's path on a newer GPU.
FORCE_VARIABLE = "RORQUAL_PLATFORM"
SERIAL_VARIABLE = "RORQUAL_DISABLE_DEPENDENT_LAUNCH"  # if set, no two kernels overlap


@dataclass(frozen=True)
class Platform:
    name: str  # chooses the code paths and tiles
    arch: str  # what kernels are compiled for: the same, unless the platform is forced
    processors: int
    shared_memory: int
    tuned: bool = True  # whether kernels written for this one architecture may be used
    invariant: bool = False  # whether each output's order of summation must not follow the batch

    @classmethod
    def named(cls, name: str) -> "Platform":
        if name not in ARCHITECTURES:
            raise ConfigError(f"unknown platform {name!r}: choose from {', '.join(ARCHITECTURES)}")
        processors, kib = ARCHITECTURES[name]
        return cls(name, name, processors, kib * 1024)

    @classmethod
    def of(cls, device: torch.device) -> "Platform":
        if device.type != "cuda":
            return cls.named("cpu")
        gpu = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            arch = gpu.gcnArchName.split(":")[0]
            shared_memory = cls.named(arch if arch in ARCHITECTURES else "gfx942").shared_memory
        else:
            arch = f"sm{gpu.major}{gpu.minor}"
            shared_memory = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]
        real = cls(arch, arch, gpu.multi_processor_count, shared_memory)
        if not real.is_amd and real.capability < 80:
            raise ConfigError(f"{gpu.name} is {arch}, and the kernels need sm80 or newer")
        forced = os.environ.get(FORCE_VARIABLE) or arch
        if forced == "portable":
            return replace(real, tuned=False)
        if forced != arch and (forced != "sm80" or real.is_amd):
            raise ConfigError(f"{FORCE_VARIABLE}={forced}: choose portable, or sm80 on NVIDIA GPUs")
        return replace(real, name=forced)

    @cached_property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @cached_property
    def capability(self) -> int:
        """NVIDIA's compute capability, times ten; 0 elsewhere."""
        match = re.fullmatch(r"sm(\d+)", self.name)
        return int(match[1]) if match else 0

    @cached_property
    def fp8_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fnuz if self.name == "gfx942" else torch.float8_e4m3fn

    @cached_property
    def multiplies_fp8(self) -> bool:
        """If not, kernels decode the weights' bytes and leave activations unquantised."""
        return self.capability >= 89 or self.name in ("cpu", "gfx942", "gfx950")

    @cached_property
    def has_gluon(self) -> bool:
        """Whether the kernels written in Gluon, for Hopper, are used.

        Gluon is experimental. Nothing imports it until this holds, so that the portable kernels
        outlive a change to it.
        """
        return self.tuned and self.name == "sm90"

    def sums_in_place(self, channels: int, dtype: torch.dtype) -> bool:
        """Whether FP8 experts this wide add their results to their tokens' rows in a large step,
        and do not store each. With wider ones, storing is a small part of the work."""
        return self.has_gluon and not self.invariant and channels <= 512 and dtype == torch.bfloat16

    @cached_property
    def overlaps_launches(self) -> bool:
        """Programmatic dependent launch: a kernel may start while the one before it runs."""
        return self.capability >= 90 and not os.environ.get(SERIAL_VARIABLE)
