"""The prefill and decode servers, held to vLLM, to each other and to llm-d's settings. `deploy/lint.sh` builds them."""

import copy
import functools
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from tests.deploy import test_llm_d as routed
from tests.deploy.test_gke import BY_KIND, OLDEST_KUBERNETES
from vllm_ironwood.plugin.connector.facts import difference, facts_of
from vllm_ironwood.plugin.connector.settings import ConnectorSettings

FOLDER = Path(__file__).parents[2] / "deploy/llm-d-pd"
ROLES, ROLE_LABEL, POD_IP = ("prefill", "decode"), "llm-d.ai/role", "10.8.0.7"


def read(name):
    return list(yaml.safe_load_all((FOLDER / f"{name}.yaml").read_text()))


def patched(resource, changes):
    """The part of JSON Patch that the manifests use."""
    resource = copy.deepcopy(resource)
    for change in copy.deepcopy(changes):
        _, *path, last = (int(key) if key.isdigit() else key.replace("~1", "/") for key in change["path"].split("/"))
        parent = functools.reduce(lambda node, key: node[key], path, resource)
        if change["op"] == "test":
            assert parent[last] == change["value"]
        elif change["op"] == "remove":
            del parent[last]
        elif last == "-":
            parent.append(change["value"])
        else:
            parent[last] = change["value"]
    return resource


SETS = {role: patched(BY_KIND["Deployment"], routed.CHANGES + read(f"{role}/server")[0]) for role in ROLES}
PODS = {role: SETS[role]["spec"]["template"] for role in ROLES}
POLICIES = dict(zip(ROLES, read("network"), strict=True))
PICKER, PLUGINS = routed.picker_of(*read("router-values"))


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
    flags, (target,) = dict(flag.split("=") for flag in sidecar["args"]), routed.ROUTER["modelServers"]["targetPorts"]
    ports = {role: served[role][0].port for role in ROLES}
    assert target["number"] == ports["prefill"] == int(flags["--port"]) != ports["decode"]
    assert int(flags["--model-server-port"]) == ports["decode"] and sidecar["restartPolicy"] == "Always"
    (service,) = read("kustomization")[0]["patches"]
    assert (
        patched(BY_KIND["Service"], yaml.safe_load(service["patch"]))["spec"]["ports"][0]["targetPort"]
        == ports["prefill"]
    )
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


@pytest.mark.parametrize(("role", "other"), [ROLES, ROLES[::-1]])
def test_only_the_other_role_reaches_the_ports_of_transfers(served, role, other):
    """Two of them are picked at start-up, so only a rule without ports lets a transfer through."""
    rules = routed.POLICY["spec"]["ingress"] + POLICIES[role]["spec"]["ingress"]
    ((source,),) = (rule["from"] for rule in rules if "ports" not in rule)
    assert list(source) == ["podSelector"] and selected(source["podSelector"]) == {other}
    named = {port["port"] for rule in rules for port in rule.get("ports", ())}
    assert served[role][0].port in named and ConnectorSettings.of(served["prefill"][1]).port not in named


def test_the_decode_server_can_collect_from_no_host_but_a_prefill_server(served):
    settings, policy = ConnectorSettings.of(served["decode"][1]), POLICIES["decode"]["spec"]
    transfers, names, downloads = policy["egress"]
    assert "Egress" in policy["policyTypes"] and [selected(to["podSelector"]) for to in transfers["to"]] == [
        {"prefill"}
    ]
    assert {port["port"] for port in names["ports"]} == {53}
    assert [to["ipBlock"]["except"] for to in downloads["to"]] == [list(settings.peers)]
    assert not settings.may_collect_from("203.0.113.1")
