"""`rorqual doctor`."""

import argparse
import asyncio
import platform as python
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

from rorqual.cli.compile_target import compile_apart
from rorqual.cli.flags import add_serve_flags, api_key_from, at_least, deployment_on_paper
from rorqual.config.deployment import Deployment
from rorqual.config.gpus import TARGETS
from rorqual.errors import ConfigError
from rorqual.version import __version__

_PACKAGES = ("numpy", "safetensors", "tokenizers", "llguidance", "fastapi", "pyzmq")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("checks")
    check = group.add_mutually_exclusive_group()
    check.add_argument(
        "--target",
        choices=TARGETS,
        nargs="+",
        type=str.lower,
        help="compile every kernel that the flags would launch, with no GPU and no weights",
    )
    check.add_argument(
        "--dry-run",
        action="store_true",
        help="start one rank on this GPU with dummy weights, load it fully, and report its memory",
    )
    check.add_argument(
        "--base-url",
        metavar="URL",
        help="send probes to this running server alone and under load, and compare their bits",
    )
    group.add_argument(
        "--prompt-tokens",
        type=at_least(1),
        default=131072,
        metavar="N",
        help="the dry run's long prompt, if the context allows (default: 131072)",
    )
    group.add_argument("--output", type=Path, metavar="FILE", help="the dry run's report, as JSON")
    add_serve_flags(parser)


def run(args: argparse.Namespace) -> int:
    if args.output and not args.dry_run:
        raise ConfigError("--output is for the report of --dry-run")
    if args.base_url:
        return 0 if _check_determinism(args) else 1
    _print_versions()
    deployment = deployment_on_paper(args)
    if args.dry_run:
        from rorqual.cli.dry_run import report_dry_run

        report_dry_run(deployment, args.prompt_tokens, args.output)
        return 0
    if args.target:
        if not find_spec("triton"):
            raise ConfigError(
                "--target needs Triton, which torch's CPU builds lack: pip install triton"
            )
        passed = [compile_apart(target, deployment) for target in args.target]
    else:
        passed = [_check_this_device(deployment)]
    return 0 if all(passed) else 1


def _print_versions() -> None:
    import torch

    print(f"rorqual {__version__}, Python {python.python_version()}, {python.platform()}")
    others = (f"{name} {_version(name)}" for name in _PACKAGES)
    print(f"torch {torch.__version__}", *others, sep=", ")  # its metadata may not name the build
    if find_spec("triton"):
        import triton  # its distribution's name differs from one build of torch to the next

        print(f"Triton {triton.__version__}")
    if torch.cuda.is_available():
        runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        print(f"{runtime}, NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}")
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            print(f"GPU {index}: {gpu.name}, {gpu.total_memory / 2**30:.1f} GiB")


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "missing"


def _check_determinism(args: argparse.Namespace) -> bool:
    from rorqual.bench.client import Server
    from rorqual.bench.determinism import first_difference, make_probes

    server, probes = Server(args.base_url, api_key_from(args)), make_probes(24, 400, 16)
    print(f"Sending {len(probes)} probes to {server.url}: one at a time", flush=True)
    if difference := asyncio.run(first_difference(server, probes, 4, report=print)):
        print(f"DIFFERENT: {difference}")
        print("Tokens and logprobs repeat exactly only with --enable-deterministic-inference.")
    else:
        print("Every token and logprob was the same, bit for bit.")
    return not difference


def _check_this_device(deployment: Deployment) -> bool:
    from rorqual.ops.checks.suite import check_ops
    from rorqual.ops.runtime.platform import Platform
    from rorqual.runner.startup.layout_advice import heaviest_share
    from rorqual.runner.startup.start import bind_ops, pick_device

    # One GPU can stand for any rank, so the others need not be there.
    device = pick_device(deployment.config, 0)
    if device.type != "cuda":
        raise ConfigError("there is no GPU to check; --target compiles for one that is elsewhere")
    bind_ops(deployment, device)  # deterministic inference has kernels of its own
    platform = Platform.of(device)
    model = heaviest_share(deployment, platform)
    print(f"\nKernels against their PyTorch twins, on {platform.name} in {model.dtype}")
    print(f"  {'op':<20}{'error':>10}{'tolerance':>11}", flush=True)
    fp8 = deployment.config.fp8_cache
    checks = check_ops(deployment.model, model.comm.rank, device, model.dtype, fp8_cache=fp8)
    for check in checks:
        verdict = "ok" if check.ok else "FAILED"
        print(f"  {check.op:<20}{check.error:>10.1e}{check.tolerance:>11.1e}  {verdict}")
    return all(check.ok for check in checks)
