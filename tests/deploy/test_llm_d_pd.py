"""The prefill and decode servers, held to vLLM, to each other and to llm-d's settings. `deploy/lint.sh` builds them."""

from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from tests.deploy import test_llm_d as routed
from tests.deploy.manifests import of_kind
from tests.deploy.test_gke import OLDEST_KUBERNETES
from tests.deploy.test_network import API, BEHIND_SIDECAR, EVENTS, EVERY_PORT
from vllm_ironwood.plugin.transfer.handover.facts import difference, facts_of
from vllm_ironwood.plugin.transfer.settings import ConnectorSettings

FOLDER = Path(__file__).parents[2] / "deploy/llm-d-pd"
ROLES = ("prefill", "decode")
ROLE_LABEL = "llm-d.ai/role"
POD_IP = "10.8.0.7"
SETS = {role: of_kind("llm-d-pd", "StatefulSet")[f"ironwood-{role}"] for role in ROLES}
PODS = {role: SETS[role]["spec"]["template"] for role in ROLES}
POLICIES = {role: of_kind("llm-d-pd", "NetworkPolicy")[f"ironwood-{role}"] for role in ROLES}
PICKER, PLUGINS = routed.picker_of(yaml.safe_load((FOLDER / "router-values.yaml").read_text()))


def selected(selector):
    return {
        role for role in ROLES if selector.get("matchLabels", {}).items() <= PODS[role]["metadata"]["labels"].items()
    }


@pytest.fixture(scope="module")
def served(serve):
    def start(server):
        (variable,) = (one for one in server["env"] if one["name"] == "POD_IP")
        assert variable["valueFrom"] == {"fieldRef": {"fieldPath": "status.podIP"}}
        return serve(*(argument.replace("$(POD_IP)", POD_IP) for argument in server["args"]))

    return {role: start(*PODS[role]["spec"]["containers"]) for role in ROLES}


@pytest.mark.parametrize("role", ROLES)
def test_each_roles_resources_meet_their_schemas_and_select_only_its_pods(role):
    for resource, selector in ((SETS[role], "selector"), (POLICIES[role], "podSelector")):
        kubernetes_validate.validate(resource, OLDEST_KUBERNETES, strict=True)
        assert selected(resource["spec"][selector]) == {role}


def test_both_servers_hold_the_whole_context_and_can_use_each_others_caches(served):
    for _, config, deployment, memory in served.values():
        assert (memory.pages - 1) * deployment.paged.page_tokens >= config.model_config.max_model_len
    assert difference(*(facts_of(served[role][2], weights="the same") for role in ROLES)) is None
    prefill, decode = (ConnectorSettings.of(served[role][1]) for role in ROLES)
    assert (prefill.sends, prefill.receives, decode.sends, decode.receives) == (True, False, False, True)
    assert (prefill.host, decode.host, prefill.lease_seconds) == (POD_IP, POD_IP, decode.lease_seconds)
    assert decode.may_collect_from(prefill.host)


def test_the_router_reaches_the_prefill_server_itself_and_the_decode_server_through_the_sidecar(served):
    (sidecar,) = PODS["decode"]["spec"]["initContainers"]
    flags = dict(flag.split("=") for flag in sidecar["args"])
    (target,) = routed.ROUTER["modelServers"]["targetPorts"]
    ports = {role: served[role][0].port for role in ROLES}
    assert ports["prefill"] == target["number"]
    assert int(flags["--port"]) == target["number"]
    assert ports["decode"] != target["number"]
    assert int(flags["--model-server-port"]) == ports["decode"] and sidecar["restartPolicy"] == "Always"
    assert of_kind("llm-d-pd", "Service")["ironwood"]["spec"]["ports"][0]["targetPort"] == ports["prefill"]
    for role in ROLES:
        assert PODS[role]["spec"]["containers"][0]["ports"] == [{"name": "http", "containerPort": ports[role]}]
        assert served[role][0].enable_prompt_tokens_details
        assert f"@{POD_IP}:{target['number']}@" in served[role][1].kv_events_config.topic


def test_the_router_has_a_profile_for_each_role_and_reads_events_as_without_roles():
    assert selected(routed.ROUTER["modelServers"]) == set(ROLES)
    assert routed.PLUGINS.items() <= PLUGINS.items()
    assert PLUGINS["disagg-profile-handler"]["deciders"]["prefill"] in PLUGINS
    profiles = {one["name"]: [step["pluginRef"] for step in one["plugins"]] for one in PICKER["schedulingProfiles"]}
    for role in ROLES:
        assert (PODS[role]["metadata"]["labels"][ROLE_LABEL], profiles[role][0]) == (role, f"{role}-filter")
        assert set(profiles[role]) <= set(PLUGINS)


def test_the_policies_were_evaluated_for_the_port_of_the_side_channel(served):
    assert ConnectorSettings.of(served["prefill"][1]).port in EVERY_PORT - API - EVENTS - BEHIND_SIDECAR


def test_the_decode_server_can_collect_from_no_host_but_a_prefill_server(served):
    settings = ConnectorSettings.of(served["decode"][1])
    policy = POLICIES["decode"]["spec"]
    transfers, names, downloads = policy["egress"]
    assert "Egress" in policy["policyTypes"] and [selected(to["podSelector"]) for to in transfers["to"]] == [
        {"prefill"}
    ]
    assert {port["port"] for port in names["ports"]} == {53}
    assert [to["ipBlock"]["except"] for to in downloads["to"]] == [list(settings.peers)]
    assert not settings.may_collect_from("203.0.113.1")
