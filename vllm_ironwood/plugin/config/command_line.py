"""Reads `vllm serve` flags with vLLM's own parser, for commands that start no server."""

from collections.abc import Sequence

from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser


def serve_config(model: str, flags: Sequence[str]) -> VllmConfig:
    """The configuration that `vllm serve MODEL FLAGS` would run. Of the model's files it needs only config.json."""
    args = make_arg_parser(FlexibleArgumentParser(prog="vllm serve")).parse_args([model, *flags])
    args.model = model
    args.skip_tokenizer_init = True
    args.reasoning_parser = ""  # these two would need the tokenizer, and change no program
    args.reasoning_config = None
    return AsyncEngineArgs.from_cli_args(args).create_engine_config(UsageContext.OPENAI_API_SERVER)
