"""`rorqual doctor --target`: compiling a deployment's kernels for a GPU that is elsewhere."""

import subprocess
import sys

from rorqual.cli.parser import error_line
from rorqual.config.deployment import Deployment
from rorqual.errors import RorqualError
from rorqual.protocol import wire


def compile_apart(target: str, deployment: Deployment) -> bool:
    """In a process of its own, since Triton 3.6 keeps the FP8 casts of its first AMD target."""
    sys.stdout.flush()
    command = [sys.executable, "-P", "-m", __name__, target]
    return subprocess.run(command, input=wire.encode(deployment)).returncode == 0


def compile_for(target: str, deployment: Deployment) -> bool:
    from rorqual.ops.kernel_ops import KernelOps
    from rorqual.ops.runtime.launch import CompileReport, compile_only, keep_batch_invariant
    from rorqual.ops.runtime.machine_code import flaws, matrix_instructions
    from rorqual.ops.runtime.platform import Platform
    from rorqual.parallel.comm import Comm
    from rorqual.runner.startup.warmup import trace_warmup

    platform, layout = Platform.named(target), deployment.layout
    print(f"\nCompiling for {target}, with {platform.shared_memory} bytes of shared memory")
    keep_batch_invariant(deployment.config.enable_deterministic_inference)
    with compile_only(platform) as compiled:
        # Where shares are uneven, the first rank's is rounded down and the last's up.
        for index in sorted({0, layout.ranks - 1}):
            trace_warmup(deployment, Comm.unconnected(layout.rank(index)), KernelOps(), platform)

    kernels: dict[str, list[CompileReport]] = {}
    for variant in compiled:
        kernels.setdefault(variant.name, []).append(variant)
    print(f"  {'kernel':<32}{'variants':>9}{'most shared':>13}  matrix instructions")
    for name, variants in sorted(kernels.items()):
        built = [variant.kernel for variant in variants if variant.kernel]
        used = " ".join(sorted({each for kernel in built for each in matrix_instructions(kernel)}))
        most = max(variant.shared_memory for variant in variants)
        print(f"  {name:<32}{len(variants):>9}{most:>13}  {used}".rstrip())
        for flaw in dict.fromkeys(flaw for kernel in built for flaw in flaws(kernel)):
            print(f"    SLOW: {flaw}")
        for error in dict.fromkeys(variant.error for variant in variants if variant.error):
            print(f"    FAILED: {error}")
    failed = sum(variant.error is not None for variant in compiled)
    print(f"{target}: {len(compiled) - failed} of {len(compiled)} variants compile and fit")
    return not failed


if __name__ == "__main__":
    try:
        given = wire.decoder(Deployment).decode(sys.stdin.buffer.read())
        sys.exit(not compile_for(sys.argv[1], given))
    except RorqualError as error:
        sys.exit(error_line(str(error)).rstrip())
    except KeyboardInterrupt:
        sys.exit(130)
