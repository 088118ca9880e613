"""Trials of the ops that read and change the streams, Engram's among them."""

from collections.abc import Iterator, Sequence

import torch

from rorqual.config.v4 import STREAMS, V4Config
from rorqual.ops.checks.inputs import Inputs
from rorqual.ops.checks.trial import ROUNDING, Trial, call_trial
from rorqual.ops.engram.twin import EngramTable
from rorqual.ops.matmul.fp4 import MX_BLOCK
from rorqual.ops.streams.twin import MIX, Mixer

_TABLE_ROWS = 50


def stream_trials(inputs: Inputs, token_counts: Sequence[int]) -> Iterator[Trial]:
    model, v4, hidden = inputs.model, inputs.model.v4, inputs.model.hidden_size
    assert v4
    rounding, norm, wide = ROUNDING[inputs.dtype], inputs.norm(hidden), torch.float32
    around = random_mixer(inputs, MIX)
    to_head = None if v4.is_v41 else random_mixer(inputs, STREAMS)
    for tokens in token_counts:
        streams, mix = (
            inputs.normal(tokens, STREAMS, hidden),
            inputs.normal(tokens, MIX, dtype=wide),
        )
        for each in (around, to_head):
            yield call_trial(
                "read_streams", rounding, streams, each, mix if v4.is_v41 else None, norm
            )
        one, other = inputs.normal(tokens, hidden), inputs.normal(tokens, hidden)
        yield call_trial("add_outputs", rounding, one, other)
        yield call_trial("write_streams", rounding, one, streams, mix)
        if v4.engram_layer_ids:
            rows = inputs.integers(0, _TABLE_ROWS + 9, tokens, 2 * v4.engram_rows)
            yield call_trial(
                "engram_lookup", 0, rows.chunk(2, 1)[1], _table(inputs, v4), inputs.dtype
            )
            gains = tuple(inputs.normal(STREAMS, hidden) for _ in range(2))
            keys_value = inputs.normal(tokens, (STREAMS + 1) * hidden)
            yield call_trial(
                "engram_update", rounding, streams, keys_value, gains, model.rms_norm_eps
            )


def random_mixer(inputs: Inputs, size: int) -> Mixer:
    v4, width, wide = inputs.model.v4, STREAMS * inputs.model.hidden_size, torch.float32
    assert v4
    weight = inputs.normal(size, width, dtype=wide) * width**-0.5
    base, scale = (inputs.normal(count, dtype=wide) for count in (size, 3 if size == MIX else 1))
    return Mixer(weight, base, scale, v4.hc_eps, v4.hc_sinkhorn_iters)


def _table(inputs: Inputs, v4: V4Config) -> EngramTable:
    width = v4.engram_head_dim
    values = inputs.normal(_TABLE_ROWS, width).to(torch.float8_e4m3fn).view(torch.uint8)
    scales = inputs.integers(120, 130, _TABLE_ROWS, width // MX_BLOCK, dtype=torch.uint8)
    if values.is_cuda:
        values, scales = values.cpu().pin_memory(), scales.cpu().pin_memory()
    return EngramTable(values, scales, 3)
