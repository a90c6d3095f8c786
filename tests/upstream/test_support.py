"""Every flag and request field that vLLM has is honoured, harmless or refused, so a new one fails here."""

import dataclasses
import inspect
import typing

import pytest
from pydantic import BaseModel
from vllm import AsyncEngineArgs, SamplingParams
from vllm.config import SpeculativeConfig
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.entrypoints.launchers.app import build_app
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.serve.engine.protocol import _REMOVED_GUIDED_FIELDS
from vllm.model_executor.models.qwen3_vl import Qwen3VLMultiModalProcessor
from vllm.sampling_params import RepetitionDetectionParams, StructuredOutputsParams
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine import utils as engine_launch

from tests.upstream import honoured
from vllm_ironwood.plugin.config import flag_support
from vllm_ironwood.plugin.internals.processor import BoundedProcessor
from vllm_ironwood.plugin.internals.tracebacks import ENGINE_FAILED
from vllm_ironwood.plugin.server import request_support, routes
from vllm_ironwood.plugin.server.bodies import BEAM_FIELDS, FIELDS, SCORING

ENGINE_FIELDS = {field.name: field.type for field in dataclasses.fields(AsyncEngineArgs)}
SAMPLING_FIELDS = {name for name in SamplingParams.__struct_fields__ if not name.startswith("_")}
STRICT_ROUTES = {"/v1/decisions", "/v1/systemone"}  # they take no sampling parameter, and refuse unknown fields


def assert_classified(names, support, also_honoured=""):
    classified = support.names + also_honoured.split()
    assert set(names) - set(classified) == set(), "unclassified"
    assert set(classified) - set(names) == set(), "gone from vLLM"
    assert len(classified) == len(set(classified)), "classified twice"


def keys_of(config):
    return [field.name for field in dataclasses.fields(config) if field.init]


def alternatives(annotation):
    return typing.get_args(annotation) or [annotation]


@pytest.fixture(scope="module")
def parser():
    return make_arg_parser(FlexibleArgumentParser())


@pytest.fixture(scope="module")
def bodies(parser):
    """By route, the models of the bodies that it takes."""

    def flatten(routes):
        for route in routes:
            yield from flatten(route.original_router.routes) if hasattr(route, "original_router") else [route]

    app = build_app(parser.parse_args(["--enable-scale-out"]), ("generate",))
    posts = [route for route in flatten(app.routes) if "POST" in getattr(route, "methods", ())]
    return {route.path: alternatives(route.body_field and route.body_field.field_info.annotation) for route in posts}


def test_every_engine_flag_is_classified():
    assert_classified(ENGINE_FIELDS, flag_support.ENGINE, honoured.ENGINE)


def test_every_other_flag_of_vllm_serve_is_classified(parser):
    flags = {action.dest for action in parser._actions} - ENGINE_FIELDS.keys()
    assert_classified(flags, flag_support.FRONTEND, honoured.FRONTEND)


def test_every_key_of_a_config_that_we_accept_is_classified():
    configs = {"speculative_config": SpeculativeConfig}  # it stays a dictionary until the model is known
    for name, annotation in ENGINE_FIELDS.items():
        for kind in filter(dataclasses.is_dataclass, alternatives(annotation)):
            configs[name] = kind
    del configs["ir_op_priority"]  # its keys are the names of torch's operations
    assert configs.keys() - flag_support.ENGINE.why_refused.keys() == flag_support.NESTED.keys()
    for name, support in flag_support.NESTED.items():
        assert_classified(keys_of(configs[name]), support)


def test_every_sampling_parameter_is_classified():
    assert_classified(SAMPLING_FIELDS, request_support.SAMPLING)
    assert_classified(keys_of(StructuredOutputsParams), request_support.STRUCTURED_OUTPUTS)
    assert keys_of(RepetitionDetectionParams) == ["max_pattern_size", "min_pattern_size", "min_count"]  # all vLLM's


def test_every_field_of_every_route_is_classified(bodies):
    unread = {*routes.OPERATIONS, *STRICT_ROUTES, SCORING}
    served = [model for route, models in bodies.items() for model in models if route not in unread]
    fields = {name for model in served if model and issubclass(model, BaseModel) for name in model.model_fields}
    assert_classified(fields - SAMPLING_FIELDS, request_support.HTTP, honoured.HTTP)
    assert set(request_support.REMOVED.names) == _REMOVED_GUIDED_FIELDS - fields


def test_every_route_that_takes_a_post_is_checked_or_refused_or_generates_nothing(bodies):
    others = {route for route in bodies if route.endswith(("render", "tokenize", "count_tokens", "cancel"))}
    others |= {"/ping", "/is_scaling_elastic_ep", "/inference/v1/abort_requests"}
    others |= {"/adapters"}  # SageMaker's LoRA route, which stays once any app in this process has had it
    assert bodies.keys() - others - routes.OPERATIONS.keys() == {*FIELDS, *STRICT_ROUTES}
    assert {model.model_config["extra"] for route in STRICT_ROUTES for model in bodies[route]} == {"forbid"}


@pytest.mark.parametrize("model", [ChatCompletionRequest, CompletionRequest])
def test_beam_search_reads_only_the_parameters_that_we_let_through(model):
    source = inspect.getsource(model.to_beam_search_params)
    read = {name for name in SAMPLING_FIELDS if f"self.{name}" in source}
    # The server passes max_tokens and logprobs itself, and a seed has nothing to change.
    assert read - {"watermarking"} == BEAM_FIELDS - {"max_tokens", "logprobs", "seed"}


def test_a_failed_engine_is_named_and_reported_as_we_expect():
    source = inspect.getsource(engine_launch)
    assert 'else "EngineCore"' in source
    assert f'"{ENGINE_FAILED} "' in source


def test_the_preprocessor_has_the_step_that_we_guard():
    ours, theirs = (cls._apply_hf_processor_main for cls in (BoundedProcessor, Qwen3VLMultiModalProcessor))
    assert list(inspect.signature(ours).parameters) == list(inspect.signature(theirs).parameters)
