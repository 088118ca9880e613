"""How each matmul is cut up: by a table tuned on the platform, or else by a plain rule."""

import json
from collections.abc import Iterator
from functools import cache
from itertools import product
from pathlib import Path
from typing import Literal, NamedTuple

import platformdirs

from rorqual.errors import ConfigError
from rorqual.ops.runtime.platform import Platform

SMALLEST_BLOCK = 16  # tokens; fewer cost a tensor core the same
MOST_SPLITS = 16
ONE_BLOCK = 32  # tokens, where a matrix has one tile for any batch
_NARROW = 512  # outputs; with no more, a matrix has too few tiles unless it is split


class MatmulShape(NamedTuple):
    bits: int  # of a weight
    outputs: int
    inputs: int
    gated: bool
    tokens: int  # rounded up to a power of two
    block: int = 0  # with experts: the most tokens that a block gives to one
    blocks: int = 0  # with experts: about how many blocks there are

    @property
    def weight_bytes(self) -> int:
        return self.outputs * self.inputs * self.bits // 8

    @property
    def key(self) -> str:
        kind = ("gated " if self.gated else "") + ("experts" if self.block else "dense")
        blocks = f" in blocks of {self.block}" if self.block else ""
        return f"{kind} {self.outputs}x{self.inputs} {self.bits}-bit, {self.tokens} tokens{blocks}"


class Tile(NamedTuple):
    """One program multiplies `tokens` x `outputs`, `inputs` at a time, over 1/`splits` of them."""

    kernel: Literal["portable", "short", "hopper", "resident", "widened", "fp4", "torch"]
    tokens: int = 0
    outputs: int = 0
    inputs: int = 0
    splits: int = 1
    warps: int = 4
    stages: int = 3


def bucket(count: int) -> int:
    """The next power of two. Counts in one bucket share their compiled kernels."""
    return 1 << max(count - 1, 0).bit_length()


def tile_for(problem: MatmulShape, platform: Platform) -> Tile:
    chosen = choices(platform)
    if problem not in chosen:
        listed = _tables(platform.name).get(problem.key) if platform.tuned else None
        if listed and not _solves(problem, listed, platform):
            raise ConfigError(f"{user_table(platform.name)} cannot serve {problem.key}: delete it")
        tile = listed or default_tile(problem, platform)
        chosen[problem] = _invariant_tile(problem, tile, platform) if platform.invariant else tile
    return chosen[problem]


@cache
def choices(platform: Platform) -> dict[MatmulShape, Tile]:
    """Every problem met so far. The tuner tries a tile by putting it here."""
    return {}


def default_tile(problem: MatmulShape, platform: Platform) -> Tile:
    if problem.bits > 8 and not problem.block and problem.tokens >= 128 and platform.name != "cpu":
        return Tile("torch")
    many = problem.block >= 128 if problem.block else problem.tokens * problem.outputs >= 2**21
    if many and suits_hopper(problem, platform):
        return Tile("hopper")
    if short := _short_tile(problem, platform):
        return short
    # Resident tiles pay where a whole matrix fits in shared memory, or an expert's rows are short.
    if problem.block:
        if _is_short(problem) and problem.block <= 32:
            return next(resident_tiles(problem, platform), portable_tile(problem, platform))
    elif problem.tokens <= 32 and problem.weight_bytes <= 2**17 * platform.processors:
        fitting = resident_tiles(problem, platform)
        if tile := min(fitting, key=lambda t: _latency(problem, t, platform), default=None):
            return tile
    return portable_tile(problem, platform)


def has_one_tile(platform: Platform) -> bool:
    """Whether each matrix takes the same tile for every batch, to keep one order of summation."""
    return platform.invariant and not platform.has_gluon


def _invariant_tile(problem: MatmulShape, usual: Tile, platform: Platform) -> Tile:
    """On Hopper, tiles that split their inputs alike and do not fold them all give the same bits.

    They feed the same tensor core instruction in the same order, whatever their other sizes.
    """
    splits = _invariant_splits(problem)
    if _has_gluon(problem, platform) and _splits_evenly(problem):
        options = [usual]
        if usual.kernel == "resident":
            options += sorted(resident_tiles(problem, platform), key=lambda tile: tile.outputs)
        for tile in options:
            wide = tile.outputs >= 64 and tile.warps >= 4
            fits = wide and (splits == 1 or problem.inputs % (splits * tile.inputs) == 0)
            if tile.splits == splits and (tile.kernel == "hopper" or fits):
                return tile
    return portable_tile(problem, platform)


def _invariant_splits(problem: MatmulShape) -> int:
    """They follow from the matrix alone, so many tokens pay for what a few need."""
    if problem.block:
        return 1
    if problem.outputs <= _NARROW:
        return min(max(problem.inputs // 512, 1), MOST_SPLITS)
    return 4 if 2 * problem.outputs <= problem.inputs and problem.outputs <= 5 * _NARROW else 1


def _splits_evenly(problem: MatmulShape) -> bool:
    """Whether `_invariant_splits` fall in the same places for each of the rule's tiles."""
    splits = _invariant_splits(problem)
    return splits == 1 or problem.inputs * problem.bits % (splits * 2048) == 0


def _latency(problem: MatmulShape, tile: Tile, platform: Platform) -> float:
    """Roughly, in microseconds: for the busiest processor to load its tiles, and to sum splits."""
    turns = -(-programs(problem, tile) * tile.splits // platform.processors)
    size = (tile.outputs + 2 * tile.tokens) * tile.inputs * problem.bits // 8
    return turns * size / 60_000 + (1 + tile.splits / 10 if tile.splits > 1 else 0)


def _is_short(problem: MatmulShape) -> bool:
    return problem.inputs * problem.bits // 8 <= 512


def _short_tile(problem: MatmulShape, platform: Platform) -> Tile | None:
    fp8 = problem.bits == 8 and platform.multiplies_fp8
    shaped = problem.inputs <= 256 and problem.outputs % 128 == 0 and not problem.gated
    if not (fp8 and shaped and problem.block >= 64):
        return None
    warps, stages = problem.block // 16, 2 if platform.is_amd else 3
    return Tile("short", problem.block, 64, problem.inputs, 1, warps, stages)


def suits_hopper(problem: MatmulShape, platform: Platform) -> bool:
    ragged = problem.inputs * problem.bits % 1024 or problem.outputs % (
        256 if problem.gated else 16
    )
    return _has_gluon(problem, platform) and not ragged and (problem.block or problem.tokens) >= 128


def _has_gluon(problem: MatmulShape, platform: Platform) -> bool:
    return platform.has_gluon and problem.bits < 32


def portable_tile(problem: MatmulShape, platform: Platform) -> Tile:
    if has_one_tile(platform) or (platform.invariant and not _splits_evenly(problem)):
        problem = problem._replace(tokens=2 * ONE_BLOCK)
    most = largest_block(platform) if problem.tokens > 256 else 64
    tokens = problem.block or min(max(problem.tokens // 2, SMALLEST_BLOCK), most)
    wide = _is_short(problem) or tokens > 32 or platform.name == "sm100"  # there, 64 would spill
    outputs, depth = (128, 128) if wide else (64, 256)  # bytes deep
    warps = 8 if tokens == 128 else 4
    tile = Tile("portable", tokens, outputs, depth * 8 // problem.bits, 1, warps)
    room = platform.processors * (2 if tokens <= 32 else 1) // programs(problem, tile)
    splits = max(min(room, problem.inputs // 512, MOST_SPLITS), 1)
    if platform.invariant:
        splits = _invariant_splits(problem)
    stages = 2 if _is_short(problem) or platform.is_amd else 4
    fitting = platform.shared_memory // stage_bytes(problem, tile, platform)
    return tile._replace(splits=splits, stages=min(stages, fitting))


def resident_tiles(problem: MatmulShape, platform: Platform) -> Iterator[Tile]:
    """Those that cut the problem evenly, and fit. `inputs` is all that a program multiplies."""
    if not _has_gluon(problem, platform) or (problem.block or problem.tokens) > 128:
        return
    limits = [problem.block] if problem.block else [16, 32, 64]
    sizes = sorted({min(problem.tokens, limit) for limit in limits})
    for size, outputs, splits in product(sizes, (128, 64, 32, 16, 8), range(1, MOST_SPLITS + 1)):
        fold = max(64 // outputs, 1)
        tokens = max(size, 8 // fold)
        steps, left = divmod(problem.inputs * problem.bits, 1024 * fold * splits)
        needed = (steps * outputs * 128 + bucket(steps) * tokens * 132) * fold + 1024
        fits = steps <= 16 and tokens * fold <= 64 and needed <= platform.shared_memory
        if fits and not left and (fold == 1 or not problem.block):
            yield Tile("resident", tokens, outputs, problem.inputs // splits, splits)


def programs(problem: MatmulShape, tile: Tile) -> int:
    """About how many have work in each split."""
    blocks = problem.blocks or -(-problem.tokens // tile.tokens)
    return blocks * -(-problem.outputs // tile.outputs)


def _solves(problem: MatmulShape, tile: Tile, platform: Platform) -> bool:
    """Whether the tile gives the right answer. One that does not compile says so itself."""
    if tile.kernel == "portable":
        whole_groups = problem.bits > 8 or tile.inputs % 128 == 0
        return whole_groups and tile.splits > 0 and problem.block in (0, tile.tokens)
    if tile.kernel == "resident":
        return tile in resident_tiles(problem, platform)
    if tile.kernel == "short":
        return tile == _short_tile(problem, platform)
    if tile == Tile("hopper"):
        return suits_hopper(problem, platform)
    return tile == Tile("torch") and problem.bits > 8 and not problem.block


def block_for(each: float, platform: Platform, in_place: bool = False) -> int:
    """The most picks in a block, where even routing gives `each` to an expert.

    `hopper` takes only 128, and skips an empty half. It pays sooner where it sums `in_place`.
    """
    if has_one_tile(platform):
        return ONE_BLOCK
    block = max(bucket(int(2 * each)), SMALLEST_BLOCK)
    if block >= (32 if in_place else 64) and platform.has_gluon:
        return 128
    return min(block, largest_block(platform))


def largest_block(platform: Platform) -> int:
    return 128 if platform.shared_memory > 128 * 1024 else 64


def stage_bytes(problem: MatmulShape, tile: Tile, platform: Platform) -> int:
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
