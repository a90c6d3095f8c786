import pytest
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.reasoning import ReasoningParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.deployments import deploy
from tests.flagship import serve_flagship
from tests.slices import describe_slice
from vllm_ironwood.plugin.config.deployment import size_pools


@pytest.fixture(scope="session")
def parse_serve():
    parser = FlexibleArgumentParser(prog="vllm")
    command = ServeSubcommand()
    command.subparser_init(parser.add_subparsers(dest="subparser"))

    def parse(*arguments):
        command.validate(args := parser.parse_args(["serve", *arguments]))
        return args

    return parse


@pytest.fixture(scope="session")
def serve(parse_serve):
    """Take `vllm serve MODEL FLAGS` through vLLM's parser and our hooks, as far as the plan for an Ironwood host."""

    def serve(model, *flags):
        args = parse_serve(model, *flags)
        assert args.model_tag == "Qwen/Qwen3.5-397B-A17B-FP8", "the plan is made from that model's config"
        assert args.reasoning_parser in ReasoningParserManager.list_registered()
        config = serve_flagship(flags)
        deployment, _ = deploy(config, describe_slice())
        return args, config, deployment, size_pools(config, deployment, on_tpu=True)

    return serve
