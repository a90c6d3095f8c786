"""A step's price, against the compiler's recorded bounds, others' timings of collectives, and sums done apart."""

import json
from dataclasses import replace

import pytest

from benchmarks import prices as benchmark
from benchmarks.prices import CONTEXT, RESULTS, decode_step, flagship
from tests.docs.pages import read_page
from vllm_ironwood.costs.link_prices import LinkPrices
from vllm_ironwood.costs.prices import Chunk, Prices, RankLoad, StepLoad
from vllm_ironwood.costs.service import Load, Service
from vllm_ironwood.costs.work import Work, added_up, overlapped
from vllm_ironwood.planning.calibration import Efficiency
from vllm_ironwood.planning.checkpoint import Checkpoint
from vllm_ironwood.planning.setup import Setup
from vllm_ironwood.specs import FLAGSHIP_CONFIG, Layout, read_model

BOUNDS = benchmark.recorded_bounds()
NOT_PRICED = {
    "moe_decode_skewed": "a price assumes uniform routing",
    "moe_prefill_skewed": "a price assumes uniform routing",
    "moe_prefill_fast_tensor_core": "it is moe_prefill under another name",
    "moe_prefill_fast_sparse_cores": "the server does not use it",
    "moe_prefill_checkpoint_tensor_core": "the server does not use it",
    "moe_decode_fp4_nearest": "the server does not use it",
    "attention_prefill_fp8": "the server does not use it",
}
FEWER_WOKEN = {"moe_decode_8", "moe_decode_tp8"}  # their one draw of the routing wakes 9 experts, and the mean is 9.3
DENSE = Checkpoint("", replace(read_model(FLAGSHIP_CONFIG), experts=None, mlp_width=17408))
DEPLOYMENTS = {
    "DP 8": replace(flagship(), split_ranks=8),
    "DP 4 x TP 2 with drafts": replace(flagship(Layout(4, 2), drafts=3), split_ranks=2),
    "TP 8": flagship(Layout(1, 8)),
    "DP 64": replace(flagship(Layout(64)), split_ranks=4),
    "dense, on one device": Setup(DENSE, Layout(1), "turboquant_3bit_nc", drafts=1).deployment(8),
}
IDLE = RankLoad()


@pytest.fixture(scope="module")
def kernel_work():
    return benchmark.kernel_work()


def microseconds(*ranks, deployment=DEPLOYMENTS["DP 8"], bucket=1024, measured_links=False):
    """Any further ranks are idle."""
    step = StepLoad(bucket, [*ranks, *[IDLE] * (deployment.ranks - len(ranks))])
    return 1e6 * Prices.of(deployment, measured_links=measured_links).seconds(step)


@pytest.mark.parametrize("case", [case for case in BOUNDS if case not in NOT_PRICED])
def test_a_kernels_price_is_within_a_tenth_of_its_recorded_bound(kernel_work, case):
    assert added_up(kernel_work[case]) == pytest.approx(BOUNDS[case], rel=0.1)


def test_no_resource_is_said_to_need_longer_than_the_recorded_bound(kernel_work):
    assert {case for case, work in kernel_work.items() if overlapped(work) > BOUNDS[case]} == FEWER_WOKEN


@pytest.mark.parametrize(
    ("deployment", "requests", "compiled_ms", "compiled_gb"),
    [
        (flagship(), 512, 22.5, 77.9),
        (flagship(), 256, 19.9, 68.1),
        (flagship(drafts=3), 256, 24.6, 77.7),
        (flagship(Layout(1, 8), max_num_seqs=8), 8, 2.9, 9.16),
    ],
)
def test_a_decode_step_costs_what_its_compiled_programs_do(deployment, requests, compiled_ms, compiled_gb):
    """The figures are those that `python -m benchmarks.step` printed for docs/performance.md."""
    step = decode_step(deployment, requests=requests, context=CONTEXT)
    assert 1e3 * Prices.of(deployment).seconds(step) == pytest.approx(compiled_ms, rel=0.05)
    moved = benchmark.decode_step_bytes(deployment, requests=requests, context=CONTEXT)
    assert moved / 1e9 == pytest.approx(compiled_gb, rel=0.05)


def test_a_layers_collectives_take_the_recorded_link_times():
    recorded = {row["case"]: row["link_us"] / 1e6 for row in json.loads((RESULTS / "links.json").read_text())}
    for tokens in (512, 8192):
        both_ways = recorded[f"xla_all_gather_{tokens}"] + recorded[f"reduce_scatter_{tokens}"]
        assert added_up(Prices.of(flagship()).links.layer(tokens // 8)) == pytest.approx(both_ways, rel=0.02)
    for tokens in (16, 64):
        layer = Prices.of(flagship(Layout(1, 8))).links.layer(tokens)
        assert added_up(layer) == pytest.approx(2 * recorded[f"all_reduce_{tokens}"], rel=0.02)


def test_measured_links_take_the_times_that_were_reported():
    links = LinkPrices(flagship(), measured=True)
    assert added_up(links.gather(8, 2**27 / 8)) == pytest.approx(1190e-6, rel=0.002)
    assert added_up(links.small_all_reduce(8, 100_000)) == pytest.approx(7.7e-6 + 100 * 0.041e-6)


def test_a_large_slice_pays_for_its_all_to_all_and_not_for_an_all_gather():
    deployment = DEPLOYMENTS["DP 64"]
    gathering = replace(deployment, references=("all_to_all",))
    step = StepLoad(1024, [RankLoad(chunks=[Chunk(1024, 0)])] * 64)
    quick, slow = (Prices.of(one).work(step) for one in (deployment, gathering))
    assert quick.links < slow.links
    # Of 65,536 tokens, 15% have an expert on a given device: two batches of 8,192 instead of eight.
    assert slow.hbm["experts"] / quick.hbm["experts"] == pytest.approx(4)


@pytest.mark.parametrize("measured_links", [False, True])
@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_the_work_adds_up_to_the_price_and_its_bound_is_lower(name, measured_links):
    deployment = DEPLOYMENTS[name]
    prices = Prices.of(deployment, measured_links=measured_links)
    part = Chunk(512, 30_000) if deployment.split_ranks > 1 else None
    for busy in (IDLE, RankLoad(3, 300_000), RankLoad(7.5, 900, [Chunk(9, 80_000), Chunk(300, 0)], part)):
        step = StepLoad(deployment.max_tokens, [busy, *[RankLoad(2, 50)] * (deployment.ranks - 1)])
        work = prices.work(step)
        assert added_up(work) == pytest.approx(prices.seconds(step), rel=1e-9)
        assert 0 < overlapped(work) < prices.seconds(step)


def test_each_kernel_costs_what_it_does_on_its_own_busiest_rank():
    """Without experts, whose price follows all ranks' tokens."""
    deployment = Setup(DENSE, Layout(8), "fp8").deployment(64)
    long = RankLoad(8, 800_000)
    many = RankLoad(64, 64 * 1024)
    assert microseconds(long, deployment=deployment) == microseconds(*[long] * 8, deployment=deployment)
    added = microseconds(long, many, deployment=deployment) - microseconds(long, deployment=deployment)
    assert added == pytest.approx(45e6 * (BOUNDS["gdn_decode"] - BOUNDS["gdn_decode_8"]), rel=0.02)


def test_a_chunk_pays_for_whole_tiles():
    one, full, over = (microseconds(RankLoad(chunks=[Chunk(tokens, 10**6)])) for tokens in (1, 128, 129))
    tile = 15 * 128 * 10**6 * 4 * 32 * 256 / 1.155e9
    assert one > tile and full < 1.25 * one and over > full + tile


def test_a_slice_adds_its_collectives_its_copies_and_a_second_scan():
    chunk = Chunk(1024, 7000)
    state = 64 * 128 * 128 * 4
    pages = 8192 * 1024
    delta_links = 3 * state + 3 * (3 * 12288 * 2)  # one host's all-gather puts three shards on its busiest link
    attention_links = 3 * (1024 * 1024 * 2) + 2 * 3 * pages / 8
    delta_bytes = 1024 * 2 * (2 * 12288 + 5 * 8192) + 12 * state
    attention_bytes = 4 * pages + 4 * 1024 * 8192 * 2
    links = (45 * delta_links + 15 * attention_links) / 100e3
    copies = (45 * delta_bytes + 15 * attention_bytes) / 3.7e6
    added = microseconds(RankLoad(slice=chunk)) - microseconds(RankLoad(chunks=[chunk]))
    assert added == pytest.approx(links + copies + 45e6 * BOUNDS["gdn_prefill"], rel=0.01)


@pytest.mark.parametrize("context", [0, 10_000, 100_000, 262_000, 500_000])
def test_the_longest_chunk_just_keeps_a_step_within_four_decode_steps(context):
    """The chunk's first tile also holds 64 decodes."""
    others = [RankLoad(64, chunks=[Chunk(960, 0)])] * 7
    limit = 4 * microseconds(RankLoad(64, context), *[RankLoad(64)] * 7, bucket=64)
    tokens = Prices.of(flagship()).most_prefill_tokens(context)
    assert microseconds(RankLoad(64, chunks=[Chunk(tokens - 64, context)]), *others) <= limit
    assert tokens == 1024 or microseconds(RankLoad(64, chunks=[Chunk(tokens + 64, context)]), *others) > limit


def test_only_length_shortens_a_chunk_and_never_below_a_tile():
    """With one request a decode step is so short that any full bucket takes more than four."""
    prices = Prices.of(flagship(max_num_seqs=1))
    assert prices.full_prefill_seconds(1024, 0) > 4 * prices.full_decode_seconds(0)
    assert [prices.most_prefill_tokens(context) for context in (0, 10**7)] == [1024, 128]


def test_drafts_do_not_lengthen_a_chunk():
    plain, drafting = (Prices.of(flagship(max_num_seqs=12, drafts=drafts)) for drafts in (0, 3))
    for context in range(0, 200_000, 10_000):
        assert drafting.most_prefill_tokens(context) == plain.most_prefill_tokens(context)


def test_the_plan_gives_one_users_steps_their_prices():
    service = Service.of(flagship(), Load(1000, 200, 1), running=1)
    assert 1e6 * added_up(service.prefill) == pytest.approx(microseconds(RankLoad(chunks=[Chunk(1000, 0)])))
    assert 1e6 * added_up(service.decode) == pytest.approx(microseconds(RankLoad(1, 1100), bucket=16))


def test_the_plan_ends_a_shortened_chunk_with_its_tile_as_the_scheduler_does():
    """The other 11 requests of a rank take 44 of the 256 tokens that a chunk may have at this length."""
    service = Service.of(flagship(max_num_seqs=12, drafts=3), Load(120_000, 900, 96, 0.96, 3.39), running=96)
    assert service.prefill_steps == pytest.approx(4800 / (256 - 44))


def test_the_slow_end_is_never_quicker_than_the_price():
    efficiency = Efficiency(hbm=0.5, matrix_and_links=0.25)
    assert [efficiency.pace(Work({"pages": 1}, links=1, overhead=overhead)) for overhead in (1, 9)] == [6, 11]


@pytest.mark.parametrize(
    ("page", "rows"),
    [
        ("performance.md", benchmark.error_rows),
        ("performance.md", benchmark.step_rows),
        ("plan.md", benchmark.calibration_rows),
    ],
)
def test_the_docs_give_the_figures_that_the_command_prints(page, rows):
    for row in rows():
        assert f"| {' | '.join(row)} |" in read_page(page)
