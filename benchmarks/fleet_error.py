"""How far the step times behind `rorqual plan`'s fleets are from published deployments of V3.

    python benchmarks/fleet_error.py

It needs no GPU. docs/fleet.md has its table, and the sources.
"""

from pathlib import Path
from typing import NamedTuple

from rorqual.config.gpus import GPUS
from rorqual.config.layout import Layout
from rorqual.config.model import ModelConfig
from rorqual.config.options import Config
from rorqual.config.tree_shape import PLAIN, TreeShape
from rorqual.planning.floors import Floors
from rorqual.planning.step_times import StepTimes

V3 = ModelConfig.load(Path(__file__).parents[1] / "tests/fixtures/shapes/deepseek-v3")
CHAIN = TreeShape(3, 1, 4)
# The published figures are other engines', whose layers take longer to start and drain than
# Rorqual's. This is fitted to SGLang's steps on one H100, which docs/performance.md has.
PEER_LAYER_SECONDS = 90e-6


class Published(NamedTuple):
    name: str
    gpu: str
    ranks: int
    phase: str
    rows: int  # in each attention group
    context: int
    rate: float  # tokens a second for each GPU
    overlaps: bool = False  # its collectives with its compute
    dp_attention: bool = True
    all_to_all: bool = True
    ep_size: int = 1  # without all-to-all
    host_seconds: float = 0  # between steps, where the scheduler did not overlap them
    accept_length: float = 1  # of CHAIN, if above 1
    prompt_tokens: float = 0  # that the same GPUs prefill, for each token that they decode

    def predicted(self, **kernels: float) -> float:
        groups = self.ranks if self.dp_attention else 1
        config = Config(
            model_path="",
            tp_size=self.ranks,
            dp_size=groups,
            enable_dp_attention=self.dp_attention,
            moe_a2a_backend="deepep" if self.all_to_all else "none",
            ep_size=self.ep_size,
            nnodes=self.ranks // 8,
            dist_init_addr="localhost:1",
        )
        times = StepTimes(Floors(V3, Layout.choose(config, V3)), GPUS[self.gpu], **kernels)
        if self.phase == "prefill":
            each, step = self.context, times.prefill(self.rows, self.context)
        else:
            shape = CHAIN if self.accept_length > 1 else PLAIN
            each, step = self.accept_length, times.decode(self.rows, self.context, shape)
        prefill = self.prompt_tokens * times.prefill(1, 1024).seconds / 1024
        return (
            groups / self.ranks / ((step.seconds + self.host_seconds) / self.rows / each + prefill)
        )

    def error(self) -> float:
        return self.predicted(layer_seconds=PEER_LAYER_SECONDS) / self.rate - 1


PUBLISHED = [
    Published("SGLang", "h100", 32, "prefill", 8, 2048, 54_543 / 8, overlaps=True),
    Published("SGLang", "h100", 32, "prefill", 4, 4096, 50_302 / 8, overlaps=True),
    Published("DeepSeek, a day's mean", "h800", 32, "prefill", 4, 4096, 32_206 / 8, overlaps=True),
    Published("RTP-LLM", "h800", 32, "prefill", 2, 4096, 5333, overlaps=True),
    Published("SGLang", "h100", 72, "decode", 256, 2000, 22_282 / 8, overlaps=True),
    Published("SGLang", "h100", 72, "decode", 256, 2000, 22_310 / 1.255 / 8),
    Published("DeepSeek, a day's mean", "h800", 144, "decode", 88, 4989, 14_800 / 8, overlaps=True),
    Published("SGLang", "h200", 16, "decode", 2, 67_584, 60.4),
    Published(
        "SGLang, with drafts", "h200", 16, "decode", 2, 67_584, 82,
        accept_length=2.44, host_seconds=2 / 51 - 2 / 60.4,
    ),
    Published(
        "TensorRT-LLM, not split", "h200", 8, "decode", 128, 2048, 1436,
        all_to_all=False, ep_size=8, prompt_tokens=0.5,
    ),
    Published(
        "TensorRT-LLM, with drafts", "h200", 8, "decode", 1, 2048, 158 / 8,
        dp_attention=False, all_to_all=False, ep_size=4, accept_length=2.82,
    ),
]  # fmt: skip


def table() -> str:
    lines = [
        "| Deployment | GPUs | Phase | Requests x tokens | Overlap | Published | Model | Error "
        "| For Rorqual |",
        "|---" * 9 + "|",
    ]
    for row in PUBLISHED:
        cells = (
            row.name,
            f"{row.ranks} {row.gpu.upper()}",
            row.phase,
            f"{row.rows} x {row.context:,}",
            "yes" if row.overlaps else "no",
            f"{row.rate:,.0f}",
            f"{row.predicted(layer_seconds=PEER_LAYER_SECONDS):,.0f}",
            f"{row.error():+.0%}",
            f"{row.predicted():,.0f}",
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
