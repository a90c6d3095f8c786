"""The loads, all for the FP8 397B on one host."""

from dataclasses import dataclass, replace

from vllm_ironwood.specs import Layout

UNCACHED = "--no-enable-prefix-caching"
DRAFTS = "--spec-method mtp --spec-tokens 3"
AGENT_SIZES = "--max-num-seqs 12 --additional-config.state_slots 36"  # those of docs/agents.md


@dataclass(frozen=True)
class Case:
    """Each client sends its next request when the last has ended, unless requests arrive at a rate."""

    name: str
    clients: int  # with a rate, the requests in a wave
    input_tokens: int = 8192
    output_tokens: int = 1024
    layout: Layout = Layout(8)  # noqa: RUF009
    flags: str = UNCACHED
    waves: float = 3  # of `clients` requests each. The first is left out, unless it is the only one
    is_staggered: bool = False  # the first wave's answers are cut short at random, and only its prompts are left out
    requests_per_second: float = 0
    history_tokens: int = 0  # of each client's conversation, cached before the first wave; turns add to it


# The default sizes, as in the other cases, but with enough memory for the conversations.
AGENTS = Case("agents", 64, 4096, 900, history_tokens=100_000, flags="--gpu-memory-utilization 0.98")
CASES = (
    Case("crowd", 512),
    Case("few", 64),
    Case("long", 1, input_tokens=100_000, output_tokens=1, waves=1),
    AGENTS,
    replace(AGENTS, name="agents_sized", flags=AGENT_SIZES, waves=2),
    replace(AGENTS, name="agents_drafts", flags=f"{AGENT_SIZES} {DRAFTS}", waves=2),
    Case("several", 256, waves=2),
    Case("steady", 512, waves=0.5, is_staggered=True),
    Case("steady_cached", 256, waves=0.5, is_staggered=True, flags=""),
    Case("answers", 128, input_tokens=1024, output_tokens=8192, waves=0.125, is_staggered=True),
    Case("poisson_light", 20, requests_per_second=2),
    Case("poisson_busy", 80, requests_per_second=7),
    Case("drafts", 256, flags=f"{UNCACHED} --max-num-seqs 32 {DRAFTS}", waves=0.5, is_staggered=True),
    Case("dp4_tp2", 128, layout=Layout(4, 2), waves=1, is_staggered=True),
    Case("dp2_tp4", 128, layout=Layout(2, 4), waves=1, is_staggered=True),
    Case("tp8", 128, layout=Layout(1, 8), waves=1, is_staggered=True, flags=f"{UNCACHED} --max-num-seqs 128"),
)
