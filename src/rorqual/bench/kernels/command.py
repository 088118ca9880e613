"""Times each GPU kernel beside its floor and any installed peer, or tunes the tiles."""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from rorqual.config.gpus import GPUS, Gpu, gpu_named
from rorqual.errors import ConfigError

if TYPE_CHECKING:
    from rorqual.bench.kernels.case import Case

TIMED_TOKENS = (1, 4, 32, 128, 1024, 8192)
TUNED_TOKENS = tuple(2**i for i in range(14))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="the cases with this in their name"
    )
    parser.add_argument("--tokens", type=_count, nargs="+", help="counts, for matmuls and experts")
    parser.add_argument("--json", action="store_true", help="print a JSON object for each row")
    parser.add_argument("--tune", action="store_true", help="write a tile table for this GPU")
    parser.add_argument("--table", type=Path, help="write it here, and not where servers read it")


def run(args: argparse.Namespace) -> int:
    import torch

    if args.table and not args.tune:
        raise ConfigError("--table needs --tune")
    if not torch.cuda.is_available():
        raise ConfigError("bench kernels needs a GPU")
    from rorqual.bench.kernels import attention_cases, matmul_cases, sparse_cases, v4_cases

    cases = list(matmul_cases.cases(args.tokens or (TUNED_TOKENS if args.tune else TIMED_TOKENS)))
    if not args.tune:
        cases += [*attention_cases.cases(), *sparse_cases.cases()]
        cases += v4_cases.cases(args.tokens or TIMED_TOKENS)
    cases = [case for case in cases if args.only in case.name]
    if not cases:
        raise ConfigError(f"--only {args.only!r} matches no case")
    torch.manual_seed(0)
    if args.tune:
        tune_cases(cases, args.table, args.json)
    else:
        time_cases(cases, GPUS.get(gpu_named(torch.cuda.get_device_name()) or ""), args.json)
    return 0


def time_cases(cases: "list[Case]", gpu: Gpu | None, as_json: bool) -> None:
    from rorqual.bench.kernels.case import OURS, microseconds
    from rorqual.ops.runtime.launch import compile_only, platform

    with compile_only(platform()):
        for case in cases:
            case.prepare()[OURS](0)
    if not as_json:
        print(f"{'us':<52}{'floor':>9}{OURS:>9}  peers")
    for case in cases:
        times: dict[str, float | str] = {}
        for name, call in case.prepare().items():
            try:
                times[name] = round(microseconds(call, _calls(case)), 1)
            except Exception as error:  # a peer may not support this GPU or shape
                if name == OURS:
                    raise
                times[name] = f"failed ({str(error).partition(chr(10))[0][:80]})"
        floor = round(_floor(case, gpu), 1) if gpu else None
        if as_json:
            print(json.dumps({"case": case.name, "floor": floor, **times}), flush=True)
        else:
            ours, peers = times.pop(OURS), ", ".join(f"{k} {v}" for k, v in times.items())
            print(f"{case.name:<52}{floor or '-':>9}{ours:>9}  {peers}", flush=True)


def tune_cases(cases: "Iterable[Case]", path: Path | None, as_json: bool) -> None:
    """The table is saved as it grows, and keeps what it had for other problems."""
    from rorqual.bench.kernels.case import OURS
    from rorqual.bench.kernels.tuner import best, tune
    from rorqual.ops.matmul import tiles
    from rorqual.ops.runtime.launch import platform

    path = path or tiles.user_table(platform().name)
    table = tiles.read_table(path)
    done: dict[tiles.MatmulShape, tiles.Tile] = {}
    for case in cases:
        for problem, timings in tune(case.prepare()[OURS], _calls(case), done):
            table[problem.key] = done[problem] = tile = best(timings)
            tiles.write_table(path, table)
            if as_json:
                rows = [[*tile, round(time, 2)] for tile, time in timings.items()]
                print(json.dumps({"case": case.name, "problem": problem.key, "timings": rows}))
            else:
                default = next(iter(timings.values()))
                print(f"{problem.key}: {default:.1f} -> {timings[tile]:.1f} us", flush=True)
    if not as_json:
        print(f"wrote {path}")


def _count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _floor(case: "Case", gpu: Gpu) -> float:
    tflops = gpu.fp8_tflops if case.fp8 else gpu.bf16_tflops
    return max(case.bytes / gpu.read_gb_s / 1e3, case.flops / tflops / 1e6)


def _calls(case: "Case") -> int:
    """Enough for a graph to outlast its launch, and to go round the copies of small weights."""
    return max(2, min(int(2000 / _floor(case, GPUS["h100"])), 48))
