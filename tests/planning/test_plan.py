"""`ironwood plan`, against the server's own sizing, the published figures, and arithmetic done apart."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from tests.deployments import config_folder
from tests.flagship import MXFP4_CONFIG, NVFP4_CONFIG
from tests.largest import LARGEST_CONFIG, SMALLEST_SLICE
from tests.slices import describe_slice
from vllm_ironwood.cli.main import main
from vllm_ironwood.costs.kernel_prices import UNPACKING
from vllm_ironwood.costs.memory import requests_that_fit
from vllm_ironwood.costs.service import Load, Service
from vllm_ironwood.costs.work import overlapped
from vllm_ironwood.demo import MODEL_FOLDER
from vllm_ironwood.planning.calibration import FITTED_LAYOUT, calibrate
from vllm_ironwood.planning.checkpoint import read_checkpoint
from vllm_ironwood.planning.published import PEER, PEER_LAYOUTS
from vllm_ironwood.planning.setup import Setup
from vllm_ironwood.plugin.config.command_line import serve_config
from vllm_ironwood.plugin.config.deployment import choose_deployment, size_pools
from vllm_ironwood.specs.codecs import CODECS
from vllm_ironwood.specs.flagship import FLAGSHIP_CONFIG, FP8_CONFIG, VISION_CONFIG
from vllm_ironwood.specs.layout import Layout

FP8, NVFP4, MXFP4 = (FLAGSHIP_CONFIG | {"quantization_config": one} for one in (FP8_CONFIG, NVFP4_CONFIG, MXFP4_CONFIG))
SEEING = {
    "architectures": ["Qwen3_5MoeForConditionalGeneration"],
    "model_type": "qwen3_5_moe",
    "text_config": FLAGSHIP_CONFIG,
    "vision_config": VISION_CONFIG,
    "quantization_config": FP8_CONFIG,
}
EACH_PUBLISHED_LOAD = pytest.mark.parametrize("point", PEER, ids=lambda point: "{}+{}x{}".format(*point))
LOAD_FLAGS = "--input-tokens {} --output-tokens {} --concurrency {} --precision fast "  # as in the published runs


@pytest.fixture
def run(tmp_path, capsys):
    """The folder's name needs quoting in a shell."""
    (folder := tmp_path / "my $model").mkdir()

    def run(flags="", config=FP8):
        with mock.patch.dict(os.environ):
            code = main(["plan", config_folder(folder, config), *flags.split()])
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def plan(run):
    return lambda flags="", config=FP8: json.loads(run(f"{flags} --json", config)[1])


def layout_of(option):
    return Layout(*option["layout"].values())


def as_served(command):
    _, _, _, model, *flags = shlex.split(command)
    config = serve_config(model, flags)
    deployment, _ = choose_deployment(config, describe_slice())
    return deployment, size_pools(config, deployment, on_tpu=True)


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        (SEEING, "--concurrency 512"),
        (SEEING, "--concurrency 64 --language-model-only --precision checkpoint --gpu-memory-utilization 0.85"),
        (NVFP4, "--precision fast --drafts 3 --cache-hit-rate 90% --kv-cache-dtype turboquant_3bit_qjl"),
        (FLAGSHIP_CONFIG, "--quantization fp8 --kv-cache-dtype fp8"),
        (MXFP4, "--kv-cache-dtype auto --gpu-memory-utilization 0.38 --concurrency 8"),
        (FP8, "--prefill-context-parallel-size 4 --concurrency 64"),
    ],
)
def test_the_server_makes_of_the_recommended_command_what_the_plan_shows(plan, config, flags):
    chosen = plan(flags, config)["recommended"]
    deployment, memory = as_served(chosen["command"])
    assert (deployment.layout, memory.as_json()) == (layout_of(chosen), chosen["memory"])
    assert deployment.precision == chosen["precision"]
    assert requests_that_fit(deployment, memory, tokens=9216) == chosen["projection"]["running"]


def test_the_default_precision_is_balanced_and_only_the_others_are_named_in_a_command(plan):
    default = plan("--kv-cache-dtype fp8")
    assert default["question"]["precisions"] == ["balanced"]
    assert default["recommended"]["precision"] == "balanced"
    assert any("differ from this load in precision" in note for note in default["notes"])
    options = plan("--kv-cache-dtype fp8 --precision fast balanced checkpoint")["options"]
    assert {one["precision"] for one in options if '"precision"' in one["command"]} == {"fast", "checkpoint"}


def test_the_largest_model_gets_the_precision_and_the_layout_that_the_server_would_choose(plan, tmp_path):
    found = plan("--kv-cache-dtype auto", LARGEST_CONFIG)
    chosen = found["recommended"]
    why = 'default precision is "checkpoint": its experts are 2,048 wide'
    assert (found["question"]["chips"], layout_of(chosen), chosen["precision"]) == (32, Layout(8, 8), "checkpoint")
    assert "--additional-config" not in chosen["command"] and why in " ".join(found["notes"])

    config = serve_config(config_folder(tmp_path, LARGEST_CONFIG), [])
    deployment, reason = choose_deployment(config, describe_slice(SMALLEST_SLICE))
    assert (deployment.layout, deployment.precision) == (Layout(8, 8), "checkpoint") and why in reason
    with pytest.raises(ValueError, match=r"No layout can serve this.* GiB of weights .* may use 87.17 GiB"):
        choose_deployment(config, describe_slice("tpu7x:2x2x4"))


def test_the_server_refuses_a_precision_that_only_its_reference_kernels_could_give(tmp_path):
    def deployed(kernels):
        own = json.dumps({"precision": "balanced", "kernels": kernels})
        config = serve_config(config_folder(tmp_path, LARGEST_CONFIG), ["--additional-config", own])
        return choose_deployment(config, describe_slice(SMALLEST_SLICE))[0]

    assert deployed("reference").fp8_activations
    with pytest.raises(ValueError, match=r'at the precision "balanced".* up to 1,024 wide.* use "checkpoint"'):
        deployed("pallas")


def test_the_most_requests_is_the_most_that_the_server_holds(plan):
    option = plan("--concurrency 9999 --kv-cache-dtype fp8")["options"][-1]
    most = option["most_requests"]
    assert layout_of(option) == Layout(1, 8) and option["projection"]["running"] == most
    held = [as_served(f"{option['command']} --max-num-seqs {max_num_seqs}") for max_num_seqs in (most, most + 1)]
    assert requests_that_fit(*held[0], tokens=9216) == most
    assert requests_that_fit(*held[1], tokens=9216) <= most


def test_it_imports_neither_jax_nor_vllm_and_ends_with_the_command():
    script = "import sys; from vllm_ironwood.cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script, "plan", MODEL_FOLDER, "--input-tokens=99"], capture_output=True, text=True
    )
    *_, command, modules = done.stdout.splitlines()
    assert command.startswith("VLLM_PLUGINS=ironwood vllm serve ") and "PROJECTIONS, not measurements" in done.stdout
    assert not {"jax", "vllm", "torch", "transformers"} & set(modules.split())


def test_the_json_keeps_the_keys_of_format_version_1(plan):
    """They come from the names of fields, so a rename would change them."""
    found = plan("--kv-cache-dtype fp8")
    assert found["format_version"] == 1
    assert " ".join(found["question"]) == (
        "checkpoints load chips dollars_per_chip_hour first_token_seconds tokens_per_second_per_user precisions "
        "kv_cache_dtypes drafts memory_share prefill_context_parallel_size"
    )
    assert " ".join(found["recommended"]["memory"]) == (
        "weight_bytes reserve_bytes seat_bytes slots slot_bytes pages page_bytes"
    )


def test_the_fit_holds_on_the_layouts_that_it_never_saw():
    """The limits are the figures in docs/plan.md, rounded up."""
    calibration = calibrate()
    assert len(calibration.held_out) == 12 and calibration.finds_flip
    assert calibration.mean_error < 0.11 and abs(calibration.worst_error) < 0.25
    assert all(one.published < one.bound for one in calibration.comparisons)
    assert calibrate({point: (1, rates[1], 1) for point, rates in PEER.items()}).efficiency == calibration.efficiency


def test_the_fit_recovers_an_efficiency_that_is_known():
    first = calibrate()
    halved = {one.point: (1, one.projected / 2, 1) for one in first.comparisons if one.layout == FITTED_LAYOUT}
    assert vars(calibrate(halved).efficiency) == pytest.approx({k: v / 2 for k, v in vars(first.efficiency).items()})


@pytest.mark.parametrize(("concurrency", "layout"), [(16, Layout(1, 8)), (512, Layout(4, 2))])
def test_the_recommendation_flips_with_the_load(plan, concurrency, layout):
    assert layout_of(plan(f"--concurrency {concurrency}")["recommended"]) == layout


@pytest.mark.parametrize("pages", ["", "--kv-cache-dtype fp8"])
@EACH_PUBLISHED_LOAD
def test_the_published_leader_leads_or_ties_and_a_clear_loser_does_not(plan, point, pages):
    found = plan(LOAD_FLAGS.format(*point) + pages)
    shown = {Layout(*sizes.values()) for sizes in found["leading_layouts"]}
    assert shown == {layout_of(option) for option in found["options"] if option["leading"]}
    (worst, loser), _, (best, leader) = sorted(zip(PEER[point], PEER_LAYOUTS, strict=True))
    assert leader in shown and found["recommended"]["leading"]
    assert (loser not in shown) == (best > found["calibration"]["tie_factor"] * worst)


@pytest.mark.parametrize(
    ("pages", "percent_behind"), [("--kv-cache-dtype fp8", [0, 4, 6, 0, 3, 0]), ("", [0, 4, 6, 13, 3, 0])]
)
def test_the_layout_picked_was_published_as_far_behind_the_leader_as_the_docs_say(plan, pages, percent_behind):
    picks = {point: layout_of(plan(LOAD_FLAGS.format(*point) + pages)["recommended"]) for point in PEER}
    behind = [1 - PEER[point][PEER_LAYOUTS.index(pick)] / max(PEER[point]) for point, pick in picks.items()]
    assert [round(100 * fraction) for fraction in behind] == percent_behind


@pytest.mark.parametrize("misjudged", PEER_LAYOUTS, ids=str)
def test_the_tie_is_as_wide_as_the_error_between_any_two_layouts_at_one_load(misjudged):
    """Each load has its own error, which its layouts share."""
    calibration = calibrate()
    comparisons = [
        replace(one, projected=one.published * one.point.concurrency * (1.5 if one.layout == misjudged else 1))
        for one in calibration.comparisons
    ]
    assert replace(calibration, comparisons=comparisons).tie_factor == pytest.approx(1.5)


def test_options_that_miss_a_goal_by_less_than_the_error_tie_with_one_that_meets_it(plan):
    found = plan("--precision fast --kv-cache-dtype fp8 --tokens-per-second-per-user 12")
    leading = [one["projection"]["goals"] for one in found["options"] if one["leading"]]
    assert leading == ["possible", "met", "possible"]
    assert layout_of(found["recommended"]) == Layout(4, 2)
    assert "2 would miss the goals" in found["tie"]
    assert found["recommended"]["reason"].startswith("Of those in the tie that meet the goals")


def test_a_cheaper_option_that_misses_a_goal_ties_only_within_the_error_and_is_not_recommended(plan):
    """At the slow end, DP 8 takes over twice the goal, DP 4 a little more than it, and TP 8 has a queue."""
    found = plan("--precision fast --kv-cache-dtype fp8 --concurrency 400 --first-token-seconds 0.7")
    assert [sizes["data_parallel_size"] for sizes in found["leading_layouts"]] == [4, 2]
    assert layout_of(found["recommended"]) == Layout(2, 4)
    assert "meets the goals, or cheaper. That leaves aside options in which requests wait in the queue." in found["tie"]


@pytest.mark.parametrize(("miss", "ties"), [(1.32, True), (1.34, False)])
def test_a_miss_of_a_goal_ties_up_to_the_worst_underestimate_and_not_the_ties_width(plan, miss, ties):
    flags = "--kv-cache-dtype fp8 --concurrency 400"
    seconds = plan(flags)["options"][1]["projection"]["first_token_seconds"]["slow"]
    found = plan(f"{flags} --first-token-seconds {seconds / miss}")
    assert found["recommended"]["projection"]["goals"] == "met" and miss < found["calibration"]["tie_factor"]
    assert found["options"][1]["leading"] == ties


@EACH_PUBLISHED_LOAD
def test_a_width_from_the_other_loads_alone_takes_in_a_loads_published_leader(point):
    width = calibrate({other: rates for other, rates in PEER.items() if other != point}).tie_factor
    runs = [one for one in calibrate().comparisons if one.point == point]
    assert width * max(runs, key=lambda one: one.published).projected > max(one.projected for one in runs)


def test_the_text_marks_the_tie_and_gives_one_command_with_its_reason(run):
    _, out, _ = run("--concurrency 512 --kv-cache-dtype fp8")
    text = " ".join(out.split())
    assert [line.split()[2] for line in out.splitlines() if line.startswith("fp8") and " = " in line] == ["8", "4"]
    assert "A tie between DP 8 x TP 1 and DP 4 x TP 2." in text and text.count("vllm serve") == 1
    assert "Recommended: pages fp8, layout DP 4 x TP 2. Of the tie, it has" in text


def test_a_clear_leader_is_shown_without_a_tie(run, plan):
    flags = "--concurrency 600 --kv-cache-dtype fp8"
    assert (plan(flags)["tie"], len(plan(flags)["leading_layouts"])) == (None, 1)
    assert "A tie" not in (out := run(flags)[1]) and " = " not in out


def test_the_figures_of_a_row_agree_with_each_other(plan):
    """By Little's law, and by the price of a host."""
    for option in plan("--concurrency 600 --price 5.40 --drafts 2")["options"]:
        found = option["projection"]
        for end in ("slow", "bound"):
            rate = 4 * found["tokens_per_second_per_chip"][end]
            seconds = found["first_token_seconds"][end] + 1023 / found["tokens_per_second_per_user"][end]
            assert rate / 9216 * seconds == pytest.approx(600)
            assert found["dollars_per_million_tokens"][end] * rate * 3600 / 1e6 == pytest.approx(4 * 5.40)
            assert found["dollars_per_million_output_tokens"][end] * rate * 400 / 1e6 == pytest.approx(4 * 5.40)
        assert found["tokens_per_second_per_chip"]["slow"] < found["tokens_per_second_per_chip"]["bound"]


def test_one_users_bound_is_the_time_to_read_the_active_weights(tmp_path):
    """The 397B uses 17 billion for a token, of which the embedding's one billion is not read."""
    setup = Setup(read_checkpoint(config_folder(tmp_path, FLAGSHIP_CONFIG), with_vision=False), Layout(1, 8), "fp8")
    service = Service.of(setup.deployment(1), Load(10, 10, 1), running=1)
    assert service.tokens_per_second_per_user(overlapped) == pytest.approx(8 * 3.7e12 / (2 * 16e9), rel=0.1)
    assert service.decode.bound_by == "HBM: other weights"


def test_cache_hits_shorten_the_first_token_and_long_contexts_are_bound_by_pages(plan):
    flags = "--input-tokens 200000 --concurrency 32 --kv-cache-dtype auto --cache-hit-rate"
    cold, warm = (plan(f"{flags} {rate}")["options"][0]["projection"] for rate in (0, 0.99))
    assert warm["first_token_seconds"]["slow"] < cold["first_token_seconds"]["slow"] / 20
    assert warm["decode_bound_by"] == "HBM: pages"


@pytest.mark.parametrize(("speed", "goals"), [(5, "met"), (30, "possible"), (500, "missed")])
def test_the_recommendation_says_how_it_stands_to_the_goals(plan, speed, goals):
    assert plan(f"--tokens-per-second-per-user {speed}")["recommended"]["projection"]["goals"] == goals


def test_a_goal_overrules_cost_and_its_concurrency_is_the_last_that_meets_it(plan):
    flags = "--kv-cache-dtype fp8 --first-token-seconds 0.7 --concurrency"
    chosen = plan(f"{flags} 400")["recommended"]
    assert (layout_of(chosen), chosen["projection"]["goals"]) == (Layout(2, 4), "met")
    assert layout_of(plan("--concurrency 400")["recommended"]) != Layout(2, 4)
    most = chosen["concurrency_within_goals"]
    assert [plan(f"{flags} {count}")["options"][2]["projection"]["goals"] for count in (most, most + 1)] == [
        "met",
        "possible",
    ]


def test_fewer_bits_hold_more_requests_but_are_recommended_only_when_needed(plan):
    found = plan("--kv-cache-dtype all --concurrency 64")
    most = {one["kv_cache_dtype"]: one["most_requests"] for one in found["options"] if layout_of(one) == Layout(8)}
    assert list(most) == ["auto", "fp8", *CODECS]
    assert most["auto"] < most["fp8"] < most["turboquant_4bit_nc"]
    assert most["turboquant_4bit_nc"] < most["turboquant_2p5bit"]
    assert found["recommended"]["kv_cache_dtype"] == "auto"
    assert plan("--concurrency 630")["recommended"]["kv_cache_dtype"] == "turboquant_k8v4"
    assert plan(config=NVFP4)["options"][0]["most_requests"] > most["auto"]


def test_unpacking_costs_what_the_recorded_schedules_say():
    results = json.loads((Path(__file__).parents[2] / "benchmarks/results/turboquant.json").read_text())
    ratios = {one["case"].removeprefix("attention_decode_"): one["bound_us"] / one["floor_us"] for one in results}
    recorded = {name: ratios[name.removeprefix("turboquant_").removesuffix("_nc")] for name in CODECS}
    assert pytest.approx(recorded, rel=0.05) == UNPACKING


def test_a_load_with_cache_hits_gets_states_for_its_conversations(plan):
    chosen = plan("--cache-hit-rate 0.8 --concurrency 64")["recommended"]
    assert (chosen["memory"]["slots"] - 1) * layout_of(chosen).ranks == 3 * 64


def test_splitting_takes_memory_from_the_pages_and_shortens_a_long_prompt(plan):
    flags = "--input-tokens 100000 --concurrency 8 --kv-cache-dtype fp8"
    whole, split = (plan(f"{flags} --prefill-context-parallel-size {ranks}") for ranks in (1, 4))
    assert list(map(layout_of, split["options"])) == [Layout(8), Layout(4, 2)]
    before = whole["options"][0]
    after = split["options"][0]
    assert after["memory"]["reserve_bytes"] > before["memory"]["reserve_bytes"]
    assert after["memory"]["pages"] < before["memory"]["pages"]
    assert after["projection"]["first_token_seconds"]["slow"] < before["projection"]["first_token_seconds"]["slow"] / 2
    assert "--prefill-context-parallel-size 4" in after["command"] and "--prefill" not in before["command"]
    assert ["No TPU compiler has built" in " ".join(found["notes"]) for found in (whole, split)] == [False, True]


def test_splitting_over_more_ranks_than_a_host_has_gets_more_hosts(plan):
    found = plan("--prefill-context-parallel-size 16 --kv-cache-dtype fp8")
    assert (found["question"]["chips"], layout_of(found["recommended"])) == (8, Layout(16))


def test_a_model_that_needs_two_hosts_gets_them(plan):
    found = plan(config=FLAGSHIP_CONFIG)
    assert found["question"]["chips"] == 8 and "--nnodes 2" in found["recommended"]["command"]


def test_a_layout_that_does_not_fit_is_shown_as_such(run):
    code, out, _ = run("--gpu-memory-utilization 0.585 --kv-cache-dtype fp8")
    assert code == 0 and [line.split()[1:3] for line in out.splitlines() if "does not fit" in line] == [["DP", "8"]]


def test_a_quantisation_in_a_file_of_its_own_is_found(tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": NVFP4_CONFIG}))
    assert read_checkpoint(config_folder(tmp_path, FLAGSHIP_CONFIG), with_vision=False).weights == "NVFP4"


@pytest.mark.parametrize(
    ("flags", "config", "message"),
    [
        ("--chips 4", FLAGSHIP_CONFIG, "Nothing fits on 4 chip(s)"),
        ("--chips 16", LARGEST_CONFIG, "Nothing fits on 16 chip(s). For one request under DP 4 x TP 8, each device"),
        ("--precision checkpoint fast", LARGEST_CONFIG, 'Cannot serve this model at the precision "fast"'),
        ("--input-tokens 262000", FP8, "has 262,144 positions"),
        ("--acceptance-length 2", FP8, "--drafts 0 cannot give"),
        ("--prefill-context-parallel-size 0", FP8, "cannot be 0; use 1 or more"),
        ("--prefill-context-parallel-size 3", FP8, "must divide the data-parallel ranks"),
        ("--prefill-context-parallel-size 16 --chips 4", FP8, "on 4 chip(s) have 1, 2, 4, 8; use one of those"),
        ("--drafts 1", FP8 | {"mtp_num_hidden_layers": 0}, "no draft head"),
        ("", {"architectures": ["LlamaForCausalLM"]}, "serves the Qwen3.5 family"),
        ("", {key: value for key, value in FP8.items() if key != "head_dim"}, "lacks 'head_dim'"),
    ],
)
def test_a_question_with_no_answer_gets_the_cause(run, flags, config, message):
    code, out, error = run(flags, config)
    assert (code, out) == (1, "") and message in error


@pytest.mark.parametrize("flag", ["--price=-1", "--price=nan", "--concurrency=0", "--cache-hit-rate=90", "--chips=3"])
def test_a_bad_flag_is_named(run, capsys, flag):
    with pytest.raises(SystemExit):
        run(flag)
    assert flag.split("=")[0] in capsys.readouterr().err.splitlines()[-1]
