"""Products compile for every target, and never again once warmed up."""

import pytest
import torch

from rorqual.bench.kernel_weights import RandomWeights
from rorqual.core.errors import ConfigError
from rorqual.ops.kernels import linear, moe, tiles
from rorqual.ops.kernels.launch import compile_only, platform
from rorqual.ops.platform import Platform

META = torch.device("meta")


def run_layer(random, tokens):
    x, norm = random.normal(tokens, 7168), random.norm(7168)
    layer = random.moe(random.router(7168, 256, 8, groups=8), 256, 1)
    linear.norm_linear(x, x, norm, random.linear(2112, 7168))
    normed, _ = linear.add_norm(x, x, norm, layer.experts.gate_up)
    moe.moe(normed, layer, torch.empty(tokens, dtype=torch.bool, device=META))


def compiled(target, counts, fp8=True):
    with compile_only(Platform.named(target)) as report:
        for tokens in counts:
            run_layer(RandomWeights(META, fp8=platform().fp8_dtype if fp8 else None), tokens)
    return report


@pytest.mark.parametrize("target", ["sm80", "sm90", "sm100", "gfx942", "gfx950"])
def test_a_v3_layer_compiles_and_fits(target):
    report = compiled(target, [1, 4096])
    assert len(report) > 10
    assert [row for row in report if row.error] == []


@pytest.mark.parametrize(("warmed", "met"), [(32, [17, 31]), (4096, [2049, 3001])])
def test_counts_up_to_a_power_of_two_need_no_other_kernels(warmed, met):
    assert len(compiled("sm90", [warmed, *met])) == len(compiled("sm90", [warmed]))


def test_a_table_is_read_as_written_and_a_broken_one_is_named(tmp_path):
    path, table = tmp_path / "tiles" / "sm90.json", {"a": tiles.Tile("portable", 16, 64, 128)}
    tiles.write_table(path, table)
    assert tiles.read_table(path) == table
    path.write_text("[1]")
    with pytest.raises(ConfigError, match=r"sm90\.json"):
        tiles.read_table(path)
