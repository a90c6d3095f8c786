"""The fleet's arguments, held to vLLM and to the router's settings. `deploy/lint.sh` checks its schemas."""

from pathlib import Path

import pytest
import yaml

from tests.deploy.manifests import pods_of
from tests.deploy.test_gke import BY_KIND, SERVER, TEMPLATE
from tests.deploy.test_network import API, EVENTS
from vllm_ironwood.plugin.transfer.settings import ConnectorSettings
from vllm_ironwood.specs.chip import GIB

FOLDER = Path(__file__).parents[2] / "deploy/llm-d"
VALUES = yaml.safe_load((FOLDER / "router-values.yaml").read_text())
FLEET = pods_of("llm-d")["ironwood"].container
ROUTER = VALUES["router"]


def picker_of(values):
    """The endpoint picker's config, and its plugins' parameters by type."""
    settings = values["router"]["epp"]
    picker = yaml.safe_load(settings["pluginsCustomConfig"][settings["pluginsConfigFile"]])
    return picker, {plugin["type"]: plugin.get("parameters") for plugin in picker["plugins"]}


_, PLUGINS = picker_of(VALUES)


@pytest.fixture(scope="module")
def served(serve):
    return serve(*FLEET["args"])


def test_the_router_finds_the_servers_and_reads_their_events(served):
    args, config, deployment, _ = served
    events = config.kv_events_config
    index = PLUGINS["precise-prefix-cache-producer"]
    ports = index["kvEventsConfig"]["podDiscoveryConfig"]
    assert (events.publisher, events.endpoint) == ("zmq", f"tcp://*:{ports['socketPort']}")
    assert events.replay_endpoint == f"tcp://*:{ports['replaySocketPort']}"
    assert events.topic == f"{index['kvEventsConfig']['topicFilter']}$(POD_IP):{args.port}@{args.model_tag}"
    assert index["tokenProcessorConfig"]["blockSizeTokens"] == deployment.paged.page_tokens
    url = f"http://{BY_KIND['Service']['metadata']['name']}:{args.port}"
    assert args.enable_scale_out, "or the routes that it asks for tokens answer 403"
    assert PLUGINS["token-producer"] == {"modelName": args.model_tag, "vllm": {"url": url}}
    assert ROUTER["modelServers"]["matchLabels"] == TEMPLATE["metadata"]["labels"]
    assert ({args.port}, set(ports.values())) == (API, EVENTS), "the ports that the policy opens to the router"


def test_the_pod_asks_for_the_memory_that_offload_adds(served):
    before, after = (int(server["resources"]["requests"]["memory"].removesuffix("Gi")) for server in (SERVER, FLEET))
    assert ConnectorSettings.of(served[1]).offload_bytes == (after - before) * GIB
