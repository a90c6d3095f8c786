"""The loads, all for the FP8 397B on one host."""

from dataclasses import dataclass

from vllm_ironwood.specs import Layout

UNCACHED = "--no-enable-prefix-caching"


@dataclass(frozen=True)
class Case:
    """Each client sends its next request when the last has ended, unless requests arrive at a rate."""

    name: str
    clients: int  # with a rate, the requests in a wave
    input_tokens: int = 8192
    output_tokens: int = 1024
    layout: Layout = Layout(8)  # noqa: RUF009
    flags: str = UNCACHED
    waves: int = 3  # the first is left out, unless it is the only one
    requests_per_second: float = 0
    history_tokens: int = 0  # of each client's conversation, cached before the first wave; turns add to it


CASES = (
    Case("crowd", 512),
    Case("few", 64),
    Case("long", 1, input_tokens=100_000, output_tokens=1, waves=1),
    Case(
        "agents",
        64,
        input_tokens=4096,
        output_tokens=900,
        history_tokens=100_000,
        flags="--max-num-seqs 16 --additional-config.state_slots 48",
    ),
    Case("several", 256),
    Case("several_cached", 256, flags=""),
    Case("answers", 64, input_tokens=1024, output_tokens=8192, waves=2),
    Case("poisson_light", 50, requests_per_second=1),
    Case("poisson_busy", 200, requests_per_second=6),
    Case("drafts", 256, flags=f"{UNCACHED} --max-num-seqs 32 --spec-method mtp --spec-tokens 3"),
    Case("dp4_tp2", 128, layout=Layout(4, 2)),
    Case("dp2_tp4", 128, layout=Layout(2, 4)),
    Case("tp8", 128, layout=Layout(1, 8), flags=f"{UNCACHED} --max-num-seqs 128"),
)
