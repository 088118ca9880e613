"""How each matrix product is cut up: by a table tuned on the platform, or else by a plain rule."""

import json
from collections.abc import Iterator
from functools import cache
from itertools import product
from pathlib import Path
from typing import Literal, NamedTuple

import platformdirs

from rorqual.core.errors import ConfigError
from rorqual.ops.platform import Platform

SMALLEST_BLOCK = 16  # tokens; fewer cost a tensor core the same


class Problem(NamedTuple):
    bits: int  # of a weight
    outputs: int
    inputs: int
    gated: bool
    tokens: int  # rounded up to a power of two
    block: int = 0  # with experts: the most tokens that a block gives to one
    blocks: int = 0  # with experts: about how many blocks there are

    @property
    def key(self) -> str:
        kind = ("gated " if self.gated else "") + ("experts" if self.block else "dense")
        blocks = f" in blocks of {self.block}" if self.block else ""
        return f"{kind} {self.outputs}x{self.inputs} {self.bits}-bit, {self.tokens} tokens{blocks}"


class Tile(NamedTuple):
    """One program multiplies `tokens` x `outputs`, `inputs` at a time, over 1/`splits` of them."""

    kernel: Literal["portable", "hopper", "resident", "torch"]
    tokens: int = 0
    outputs: int = 0
    inputs: int = 0
    splits: int = 1
    warps: int = 4
    stages: int = 3


def bucket(count: int) -> int:
    """The next power of two. Counts in one bucket share their compiled kernels."""
    return 1 << max(count - 1, 0).bit_length()


def tile_for(problem: Problem, platform: Platform) -> Tile:
    chosen = choices(platform)
    if problem not in chosen:
        tuned = _tables(platform.name).get(problem.key)
        chosen[problem] = tuned or default_tile(problem, platform)
    return chosen[problem]


@cache
def choices(platform: Platform) -> dict[Problem, Tile]:
    """Every problem met so far. The tuner tries a tile by putting it here."""
    return {}


def default_tile(problem: Problem, platform: Platform) -> Tile:
    if problem.bits > 8 and not problem.block and problem.tokens >= 128 and platform.name != "cpu":
        return Tile("torch")
    many = problem.block >= 128 if problem.block else problem.tokens * problem.outputs >= 2**21
    if many and suits_hopper(problem, platform):
        return Tile("hopper")
    return portable_tile(problem, platform)


def suits_hopper(problem: Problem, platform: Platform) -> bool:
    whole = (
        problem.inputs * problem.bits % 1024 == 0
        and problem.outputs % (256 if problem.gated else 16) == 0
    )
    return (
        platform.name == "sm90"
        and problem.bits < 32
        and whole
        and (problem.block or problem.tokens) >= 128
    )


def portable_tile(problem: Problem, platform: Platform) -> Tile:
    tokens = problem.block or min(max(problem.tokens // 2, SMALLEST_BLOCK), largest_block(platform))
    short = problem.inputs * problem.bits <= 8 * 512
    outputs = 128 if short or tokens > 32 else 64
    depth = 256 if outputs == 64 else 128  # bytes
    tile = Tile(
        "portable", tokens, outputs, depth * 8 // problem.bits, 1, 8 if tokens == 128 else 4
    )
    splits = min(2 * platform.processors // programs(problem, tile), problem.inputs // 512, 16)
    stages = min(platform.shared_memory // stage_bytes(problem, tile, platform), 4)
    return tile._replace(
        splits=max(splits, 1), stages=min(stages, 2 if short or platform.is_amd else 4)
    )


def resident_tiles(problem: Problem, platform: Platform) -> Iterator[Tile]:
    """Those that cut the problem evenly, and fit. `inputs` is all that a program multiplies."""
    if platform.name != "sm90" or problem.bits == 32 or (problem.block or problem.tokens) > 128:
        return
    sizes = (
        [problem.block if problem.tokens > SMALLEST_BLOCK else problem.tokens]
        if problem.block
        else {min(problem.tokens, most) for most in (16, 32, 64)}
    )
    for size, outputs, splits in product(sorted(sizes), (128, 64, 32, 16, 8), range(1, 17)):
        fold = max(64 // outputs, 1)
        tokens = max(size, 8 // fold)
        steps, left = divmod(problem.inputs * problem.bits, 1024 * fold * splits)
        needed = (steps * outputs * 128 + bucket(steps) * tokens * 132) * fold + 1024
        fits = steps <= 16 and tokens * fold <= 64 and needed <= platform.shared_memory
        if fits and not left and (fold == 1 or not problem.block):
            yield Tile("resident", tokens, outputs, problem.inputs // splits, splits)


def programs(problem: Problem, tile: Tile) -> int:
    """About how many have work in each split."""
    blocks = problem.blocks or -(-problem.tokens // tile.tokens)
    return blocks * -(-problem.outputs // tile.outputs)


def largest_block(platform: Platform) -> int:
    return 128 if platform.shared_memory > 128 * 1024 else 64


def stage_bytes(problem: Problem, tile: Tile, platform: Platform) -> int:
    """The shared memory that one stage of the pipeline needs, at most."""
    token_bits = 32 if problem.bits == 8 and not platform.multiplies_fp8 else problem.bits
    operands = (tile.tokens * token_bits + tile.outputs * problem.bits) * tile.inputs // 8
    return operands + 4 * (tile.tokens + tile.outputs)


def user_table(name: str) -> Path:
    """Where the tuner writes. Its entries go before the shipped ones."""
    return platformdirs.user_config_path("rorqual") / "tiles" / f"{name}.json"


def read_table(path: Path) -> dict[str, Tile]:
    if not path.exists():
        return {}
    try:
        return {key: Tile(*row) for key, row in json.loads(path.read_text()).items()}
    except (ValueError, TypeError, AttributeError) as error:
        raise ConfigError(f"{path} is not a tile table ({error}): delete it") from error


def write_table(path: Path, table: dict[str, Tile]) -> None:
    rows = ",\n".join(f" {json.dumps(key)}: {json.dumps(tile)}" for key, tile in table.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".tmp")
    draft.write_text(f"{{\n{rows}\n}}\n")
    draft.replace(path)


@cache
def _tables(name: str) -> dict[str, Tile]:
    shipped = Path(__file__).with_name(f"tiles_{name}.json")
    return read_table(shipped) | read_table(user_table(name))
