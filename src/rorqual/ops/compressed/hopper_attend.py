"""Attention over rounded entries on Hopper, in Gluon. It takes what `attend._attend_window` takes.

A tile of entries is widened once, into shared memory, and both products read it there. A rank has
few heads, so they go on the tensor core's right, and sums are [channels, heads].
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from rorqual.ops.attention.paging import slots_of
from rorqual.ops.attention.split_kv import LOWEST
from rorqual.ops.compressed.attend import PART_TAIL, TO_BASE_2
from rorqual.ops.compressed.entry_access import angles_at, scale_of, turn
from rorqual.ops.matmul.widen import in_pairs
from rorqual.ops.runtime.launch import wait_for_inputs

_BY_HEAD = gl.constexpr(gl.BlockedLayout([1, 8], [1, 32], [4, 1], [1, 0]))


@gluon.jit(do_not_specialize=["table_stride", "sinks"])
def attend_window_hopper(
    q, q_stride, query_eps, rows, earlier, window, window_table, plane, page_table, table_stride,
    indexes, counts, indexes_stride, parts, sinks, positions, rope, out,
    HEADS: gl.constexpr, CHANNELS: gl.constexpr, ROTARY: gl.constexpr, PAGE: gl.constexpr,
    WINDOW: gl.constexpr, RUN: gl.constexpr, RATIO: gl.constexpr,
    AT_ONCE: gl.constexpr, TILE: gl.constexpr, PAIRS: gl.constexpr,
    W_WIDTH: gl.constexpr, W_BITS: gl.constexpr, W_BLOCK: gl.constexpr, W_TAIL: gl.constexpr,
    W_E4M3: gl.constexpr,
    WIDTH: gl.constexpr, BITS: gl.constexpr, BLOCK: gl.constexpr, TAIL: gl.constexpr,
    E4M3: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8])
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    token, split, splits = gl.program_id(0).to(gl.int64), gl.program_id(2), gl.num_programs(2)
    head = gl.program_id(1) * AT_ONCE + gl.arange(0, AT_ONCE, gl.SliceLayout(1, _BY_HEAD))[:, None]
    channel = gl.arange(0, CHANNELS, gl.SliceLayout(0, _BY_HEAD))[None, :]
    # PyTorch's kernels make these, and none of those lets the next kernel start early.
    position = gl.load(positions + token, cache_modifier=".cg")
    table_row = gl.load(rows + token, cache_modifier=".cg").to(gl.int64)
    angles = _angles(rope, position, AT_ONCE, CHANNELS, ROTARY)
    wait_for_inputs(PDL)
    listed = (position + 1) // max(RATIO, 1) if counts is None else gl.load(counts + token)
    query = gl.load(q + token * q_stride + head * CHANNELS + channel, head < HEADS, 0.0)
    if RATIO:
        first, nth = (splits - 1 - split) * TILE, _keys(TILE, BITS, BLOCK)
        if indexes is not None:
            indexes += token * indexes_stride
        index = _index_at(first + nth, listed, indexes)
        following = _index_at(first + nth + splits * TILE, listed, indexes)
        own_pages = page_table + table_row * table_stride
        page = gl.load(own_pages + index // (PAGE // RATIO), first + nth < listed, 0)
    query = query.to(gl.float32)
    if query_eps is not None:
        query *= gl.rsqrt(gl.sum(query * query, 1) / CHANNELS + query_eps)[:, None]
    query = gl.convert_layout(turn(query, angles), _BY_HEAD, True).to(gl.bfloat16)
    shared = (
        gl.allocate_shared_memory(gl.bfloat16, [AT_ONCE, CHANNELS], SWIZZLED, query),
        gl.allocate_shared_memory(gl.bfloat16, [TILE, CHANNELS], SWIZZLED),
        gl.allocate_shared_memory(gl.bfloat16, [AT_ONCE, TILE], SWIZZLED),
    )
    top = gl.full([AT_ONCE], LOWEST, gl.float32, gl.SliceLayout(0, MMA))
    mass = gl.zeros([TILE, AT_ONCE], gl.float32, MMA)
    total = gl.zeros([CHANNELS, AT_ONCE], gl.float32, MMA)

    last = position - gl.load(earlier + token) + RUN - 1 if RUN else position
    pages, count = window_table + table_row * table_stride, gl.minimum(last + 1, WINDOW + RUN)
    for done in range(split * TILE, count, splits * TILE):
        back = done + _keys(TILE, W_BITS, W_BLOCK)
        keys = window + slots_of(pages, last - back, back < count, PAGE) * W_WIDTH
        shared[1].store(_widened(keys, back < count, CHANNELS, W_BITS, W_BLOCK, W_TAIL, W_E4M3))
        top, mass, total = _take(shared, count - done, top, mass, total)
    if RATIO:  # each tile's pages are looked up a turn ahead, and its indexes two
        for done in range(first, listed, splits * TILE):
            entries = (
                plane + (page * (PAGE // RATIO) + index % (PAGE // RATIO)).to(gl.int64) * WIDTH
            )
            x = _widened(entries, nth + done < listed, CHANNELS, BITS, BLOCK, TAIL, E4M3)
            index, ahead = following, nth + done + splits * TILE
            page = gl.load(own_pages + index // (PAGE // RATIO), ahead < listed, 0)
            following = _index_at(ahead + splits * TILE, listed, indexes)
            shared[1].store(x)
            top, mass, total = _take(shared, listed - done, top, mass, total)

    mass = gl.sum(mass, 0)
    own = gl.program_id(1) * AT_ONCE + gl.arange(0, AT_ONCE, gl.SliceLayout(0, MMA))
    if parts is None:
        mass += gl.exp2(gl.load(sinks + own, own < HEADS, 0.0) * TO_BASE_2 - top)
        result = gl.convert_layout((total * (1 / mass)[None, :]).permute(1, 0), _BY_HEAD)
        cos, sin = _angles(rope, position, AT_ONCE, CHANNELS, ROTARY)
        result = gl.convert_layout(turn(result, (cos, -sin)), _BY_HEAD, True)
        gl.store(out + (token * HEADS + head) * CHANNELS + channel, result, head < HEADS)
    else:
        part = parts + ((token * splits + split) * HEADS + own) * (CHANNELS + PART_TAIL)
        column = gl.arange(0, CHANNELS, gl.SliceLayout(1, MMA))[:, None]
        gl.store(part[None, :] + column, total, (own < HEADS)[None, :])
        gl.store(part + CHANNELS, top, own < HEADS)
        gl.store(part + CHANNELS + 1, mass, own < HEADS)


@gluon.jit
def _index_at(nth, count, indexes):
    return nth if indexes is None else gl.load(indexes + nth, nth < count, 0)


@gluon.jit
def _angles(rope, position, HEADS: gl.constexpr, CHANNELS: gl.constexpr, ROTARY: gl.constexpr):
    """Laid out as `turn` splits the heads."""
    like = gl.zeros([HEADS, CHANNELS], gl.float32, _BY_HEAD).reshape(HEADS, CHANNELS // 2, 2)
    pair = gl.arange(0, CHANNELS // 2, gl.SliceLayout(0, gl.split(like)[0].type.layout))
    return angles_at(rope, position, pair[None, :], CHANNELS, ROTARY)


@gluon.constexpr_function
def _layout(bits, block):
    """Of [keys, units, bytes], where a unit has one scale.

    Two threads take turns at 32 channels of a key, so their writes to shared memory never conflict.
    """
    unit = min(block, 32)
    return gl.BlockedLayout([1, 32 // unit, unit * bits // 8], [16, 2, 1], [4, 1, 1], [2, 1, 0])


@gluon.jit
def _keys(TILE: gl.constexpr, BITS: gl.constexpr, BLOCK: gl.constexpr):
    return gl.arange(0, TILE, gl.SliceLayout(1, gl.SliceLayout(2, _layout(BITS, BLOCK))))[:, None]


@gluon.jit
def _widened(
    entries, wanted, CHANNELS: gl.constexpr,
    BITS: gl.constexpr, BLOCK: gl.constexpr, TAIL: gl.constexpr, E4M3: gl.constexpr,
):  # fmt: skip
    """As `load_entries`."""
    LAYOUT: gl.constexpr = _layout(BITS, BLOCK)
    UNIT: gl.constexpr = min(BLOCK, 32)
    BODY: gl.constexpr = CHANNELS - TAIL
    unit = gl.arange(0, CHANNELS // UNIT, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :]
    byte = gl.arange(0, UNIT * BITS // 8, gl.SliceLayout(0, gl.SliceLayout(0, LAYOUT)))[None, :][
        None, :, :
    ]
    in_body, rest = wanted & (unit < BODY // UNIT), entries + BODY * BITS // 8
    codes = gl.load(
        (entries + unit * (UNIT * BITS // 8))[:, :, None] + byte, in_body[:, :, None], 0
    )
    scales = gl.load(rest + 2 * TAIL + unit // (BLOCK // UNIT), in_body, 0)
    x = in_pairs(codes, scale_of(scales, E4M3)[:, :, None], BITS)
    if TAIL:  # only FP8 has one, and there a byte is a channel
        tail = (rest.to(gl.pointer_type(gl.bfloat16)) + (unit * UNIT - BODY))[:, :, None] + byte
        in_tail = (unit >= BODY // UNIT)[:, :, None]
        x = gl.where(in_tail, gl.load(tail, wanted[:, :, None] & in_tail, 0.0), x)
    return x.reshape(entries.shape[0], CHANNELS)


@gluon.jit
def _take(shared, count, top, mass, total):
    """One step of the online softmax, in base 2, over the tile's first `count` entries."""
    query, entries, weights = shared
    score = _add_product(entries, query, gl.zeros_like(mass))
    nth = gl.arange(0, mass.shape[0], gl.SliceLayout(1, mass.type.layout))[:, None]
    score = gl.where(nth < count, score * (query.shape[1] ** -0.5 * TO_BASE_2), -float("inf"))
    new_top = gl.maximum(top, gl.max(score, 0))
    weight, decay = gl.exp2(score - new_top[None, :]), gl.exp2(top - new_top)[None, :]
    weights.store(weight.to(gl.bfloat16).permute(1, 0))
    total = _add_product(entries.permute((1, 0)), weights, total * decay)
    return new_top, mass * decay + weight, total


@gluon.jit
def _add_product(left, right, total):
    """`left @ right.T`, from shared memory. All of `left` at once would fill the registers."""
    MMA: gl.constexpr = total.type.layout
    STEP: gl.constexpr = left.shape[1] // 4
    for piece in gl.static_range(4):
        a = left.slice(piece * STEP, STEP, 1).load(gl.DotOperandLayout(0, MMA, 2))
        b = right.slice(piece * STEP, STEP, 1).permute((1, 0)).load(gl.DotOperandLayout(1, MMA, 2))
        total = mma_v2(a, b, total)
    return total
