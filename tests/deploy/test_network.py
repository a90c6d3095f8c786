"""Who can connect to what, by Kubernetes' rules for NetworkPolicies applied to each manifest's pods."""

import itertools

import kubernetes_validate
import pytest

from tests.deploy.manifests import FOLDERS, LEADER_WORKER_SET, Pod, build, of_kind, pods_of
from tests.deploy.test_gke import OLDEST_KUBERNETES

API = {8000}
BEHIND_SIDECAR = {8200}
EVENTS = {5557, 5558}
# Also the TPU runtime's two, the side channel, torch's rendezvous, and one that is picked at start-up.
EVERY_PORT = API | BEHIND_SIDECAR | EVENTS | {8431, 8476, 14579, 29501, 43210}

ROUTER_LABELS = [{f"llm-d-router-{mode}": "router-epp"} for mode in ("gateway", "standalone")]
OTHERS = [
    Pod("neighbour", {"app": "other"}),
    Pod("other-slice", {f"{LEADER_WORKER_SET}/name": "other", f"{LEADER_WORKER_SET}/worker-index": "0"}),
    Pod("stranger", {"app": "other"}, namespace="default"),
    Pod("prometheus", {}, namespace="gmp-system"),
    *(Pod("router", labels) for labels in ROUTER_LABELS),
]
ANYONE = {pod.name for pod in OTHERS}
NEIGHBOURS = {"neighbour", "other-slice"}

# For each pod, the ports that each source reaches. Any other reaches none.
EXPECTED = {
    "gke": {
        "ironwood": dict.fromkeys(ANYONE | {"ironwood", "ironwood-doctor"}, API),
        "ironwood-doctor": {},
    },
    "gke-slice": {
        "ironwood-slice-leader": dict.fromkeys(ANYONE, API)
        | dict.fromkeys(("ironwood-slice-leader", "ironwood-slice-worker"), EVERY_PORT),
        "ironwood-slice-worker": dict.fromkeys(("ironwood-slice-leader", "ironwood-slice-worker"), EVERY_PORT),
    },
    "llm-d": {
        "ironwood": dict.fromkeys(NEIGHBOURS | {"ironwood", "ironwood-doctor", "prometheus"}, API)
        | {"router": API | EVENTS},
        "ironwood-doctor": {},
    },
    "llm-d-pd": {
        "ironwood-prefill": {"router": API | EVENTS, "prometheus": API, "ironwood-decode": EVERY_PORT},
        "ironwood-decode": {"router": API | EVENTS, "prometheus": API | BEHIND_SIDECAR, "ironwood-prefill": EVERY_PORT},
        "ironwood-doctor": {},
    },
}


def selects(selector, labels):
    assert set(selector) <= {"matchLabels"}
    return selector.get("matchLabels", {}).items() <= labels.items()


def is_peer(peer, pod):
    if "ipBlock" in peer:  # on GKE's Dataplane V2 an address range matches no pod
        return False
    if "namespaceSelector" in peer:
        in_namespace = selects(peer["namespaceSelector"], {"kubernetes.io/metadata.name": pod.namespace})
    else:
        in_namespace = pod.namespace == "ironwood"
    return in_namespace and selects(peer.get("podSelector", {}), pod.labels)


def permits(folder, pod, direction, other, port):
    """A pod that no policy selects is open. Otherwise any one rule of any policy will do."""
    specs = [policy["spec"] for policy in of_kind(folder, "NetworkPolicy").values()]
    specs = [spec for spec in specs if direction in spec["policyTypes"] and is_peer(spec, pod)]
    for rule in (rule for spec in specs for rule in spec.get(direction.lower(), ())):
        peers = rule.get("from" if direction == "Ingress" else "to")
        ports = rule.get("ports")
        assert all(set(one) <= {"port", "protocol"} for one in ports or ())
        to_peer = not peers or any(is_peer(peer, other) for peer in peers)
        if to_peer and (not ports or port in {one["port"] for one in ports}):
            return True
    return not specs


def reached(folder, source, target):
    return {
        port
        for port in EVERY_PORT
        if permits(folder, source, "Egress", target, port) and permits(folder, target, "Ingress", source, port)
    }


@pytest.mark.parametrize("folder", FOLDERS)
def test_each_policy_meets_its_schema(folder):
    assert of_kind(folder, "NetworkPolicy")
    for policy in of_kind(folder, "NetworkPolicy").values():
        kubernetes_validate.validate(policy, OLDEST_KUBERNETES, strict=True)


@pytest.mark.parametrize("folder", FOLDERS)
def test_each_pod_admits_the_serving_port_and_the_peers_that_it_needs_and_nothing_else(folder):
    pods = pods_of(folder)
    for target, source in itertools.product(pods.values(), [*pods.values(), *OTHERS]):
        expected = EXPECTED[folder][target.name].get(source.name, set())
        assert reached(folder, source, target) == expected, f"from {source.name} to {target.name}"


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_peers_labels_gain_nothing_in_another_namespace(folder):
    pods = pods_of(folder).values()
    stranger = Pod("stranger", {}, namespace="default")
    for target, labels in itertools.product(pods, [*ROUTER_LABELS, *(pod.labels for pod in pods)]):
        assert reached(folder, Pod("twin", labels, namespace="default"), target) == reached(folder, stranger, target)


@pytest.mark.parametrize("folder", FOLDERS)
def test_no_pod_or_service_opens_a_port_on_a_node_where_no_policy_holds(folder):
    for pod in pods_of(folder).values():
        containers = pod.spec["containers"] + pod.spec.get("initContainers", [])
        assert not pod.spec.get("hostNetwork")
        assert not any("hostPort" in port for container in containers for port in container.get("ports", ()))
    assert {service["spec"].get("type", "ClusterIP") for service in of_kind(folder, "Service").values()} == {
        "ClusterIP"
    }


@pytest.mark.parametrize("folder", FOLDERS)
def test_the_services_and_the_scraper_lead_to_ports_that_a_server_listens_on_and_admits(folder):
    others = {pod.name: pod for pod in OTHERS}
    for resource in build(folder):
        spec = resource.get("spec")
        if resource["kind"] == "Service":
            source = others["router"]
            selector = {"matchLabels": spec["selector"]}
            port = spec["ports"][0]["targetPort"]
        elif resource["kind"] == "PodMonitoring":
            source = others["prometheus"]
            selector = spec["selector"]
            port = spec["endpoints"][0]["port"]
        else:
            continue
        targets = [pod for pod in pods_of(folder).values() if selects(selector, pod.labels)]
        assert targets
        for pod in targets:
            containers = pod.spec["containers"] + pod.spec.get("initContainers", [])
            declared = {one["name"]: one["containerPort"] for container in containers for one in container["ports"]}
            assert declared.get(port, port) in reached(folder, source, pod) & set(declared.values())
