"""Settings that allow an image or a video beyond our limit are refused before anything of that size is made."""

import itertools
import json
import re
import shlex
import shutil
from contextlib import nullcontext

import pytest
from PIL import Image
from vllm import EngineArgs
from vllm.exceptions import VLLMValidationError
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.processing.context import InputProcessingContext

from tests.multimodal import write_multimodal_checkpoint, write_processor_configs
from vllm_ironwood.costs.sizing import TPU_ENCODER_CACHE_TOKENS
from vllm_ironwood.plugin.config.command_line import serve_config
from vllm_ironwood.plugin.config.processor_settings import refuse_oversized_settings
from vllm_ironwood.plugin.config.refusals import Refusals
from vllm_ironwood.specs.config import read_vision

HUGE = 469762048
MOST = {"image": 2**24, "video": 2**25}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return write_multimodal_checkpoint(tmp_path_factory.mktemp("seeing")).folder


@pytest.fixture
def folder(seeing, tmp_path):
    """A copy, since vLLM keeps each folder's preprocessor."""
    return shutil.copytree(seeing, tmp_path / "model")


def processor_of(folder, settings=None):
    config = EngineArgs(model=str(folder), mm_processor_kwargs=settings).create_engine_config()
    return MULTIMODAL_REGISTRY.create_processor(config.model_config)


def spellings(kind, pixels):
    sized = [{"max_pixels": pixels}, {"size": {"longest_edge": pixels, "shortest_edge": 4096}}]
    return [*sized, *({f"{kind}s_kwargs": settings} for settings in sized)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *((settings, "images of 458,752 tokens") for settings in spellings("image", HUGE)),
        *((settings, "videos of 229,376 tokens") for settings in spellings("video", HUGE)),
        ({"min_pixels": HUGE}, "shortest_edge, or min_pixels, of 469,762,048"),
        ({"images_kwargs": {"max_pixels": MOST["image"] + 1024}}, "images of 16,385 tokens"),
        ({"max_pixels": "many"}, "give a number of pixels"),
        ({"size": 224}, "must be JSON objects"),
        ({"patch_size": 4096}, "not cut into this model's patches"),
    ],
    ids=str,
)
def test_each_spelling_of_too_large_a_size_stops_the_start(folder, settings, message):
    with pytest.raises(ValueError, match=message):
        serve_config(str(folder), ["--mm-processor-kwargs", json.dumps(settings)])


@pytest.mark.parametrize("kind", MOST)
def test_the_checkpoints_own_size_is_refused_and_the_remedy_brings_vllm_to_our_limit(folder, kind):
    write_processor_configs(folder, **{f"{kind}_pixels": HUGE})
    with pytest.raises(ValueError, match=f"allows {kind}s of") as refusal:
        serve_config(str(folder), [])
    _, remedy = shlex.split(re.search("--mm-processor-kwargs '.*'", str(refusal.value))[0])
    largest = processor_of(folder, json.loads(remedy)).info.get_mm_max_tokens_per_item(4096, {kind: 1})
    assert largest[kind] == TPU_ENCODER_CACHE_TOKENS
    serve_config(str(folder), [f"--limit-mm-per-prompt.{kind}", "0"])


@pytest.mark.parametrize("kind", MOST)
def test_of_two_spellings_the_one_that_vllm_follows_decides(folder, kind):
    other = {"image": "video", "video": "image"}[kind]
    model_config = EngineArgs(model=str(folder)).create_engine_config().model_config
    tower = read_vision(model_config.hf_config.vision_config.to_dict())
    pairs = itertools.permutations(zip(spellings(kind, HUGE), spellings(kind, 2**20), strict=True), 2)
    for (large, _), (_, small) in pairs:
        settings = large | small
        if scope := {*large} & {*small}:
            settings[min(scope)] = large[min(scope)] | small[min(scope)]
        model_config.multimodal_config.mm_processor_kwargs = settings
        largest = MULTIMODAL_REGISTRY.get_processing_info(model_config).get_mm_max_tokens_per_item(4096, {kind: 1})
        args = EngineArgs(model=str(folder), mm_processor_kwargs=settings, limit_mm_per_prompt={other: 0})
        refuse_oversized_settings(args, tower, refusals := Refusals())
        with pytest.raises(ValueError, match="allows") if largest[kind] > TPU_ENCODER_CACHE_TOKENS else nullcontext():
            refusals.raise_together()


def test_sizes_in_the_limit_on_items_do_not_enlarge_what_vllm_warms_up_on(folder):
    size = {"count": 1, "width": 10**5, "height": 10**5}
    limits = {"image": size, "video": size | {"num_frames": 10**5}}
    config = EngineArgs(model=str(folder), limit_mm_per_prompt=limits, media_io_kwargs={"video": {"num_frames": 10**5}})
    processor = MULTIMODAL_REGISTRY.create_processor(config.create_engine_config().model_config)
    spans = processor.get_dummy_mm_inputs({"image": 1, "video": 1})["mm_placeholders"]
    assert {kind: span.get_num_embeds() for kind, (span,) in spans.items()} == {"image": 512, "video": 256}


@pytest.mark.parametrize(
    ("count", "settings", "message"),
    [
        (1, {"min_pixels": HUGE, "max_pixels": 2 * HUGE}, "the most is 16,384"),
        (1, {"images_kwargs": {"size": {"shortest_edge": HUGE, "longest_edge": 2 * HUGE}}}, "the most is 16,384"),
        (999, {"min_pixels": 2**24, "max_pixels": 2**24}, "the context length is 4,096"),
        (1, {"patch_size": 2**14}, "not cut into this model's patches"),
    ],
)
def test_a_requests_own_settings_are_refused_before_the_preprocessor_runs(
    folder, monkeypatch, count, settings, message
):
    processor = processor_of(folder)
    monkeypatch.setattr(InputProcessingContext, "call_hf_processor", lambda *_: pytest.fail("it would take gigabytes"))
    images = processor.info.parse_mm_data({"image": [Image.new("RGB", (64, 64))] * count})
    with pytest.raises(VLLMValidationError, match=message):
        processor._apply_hf_processor_main(images, settings)
