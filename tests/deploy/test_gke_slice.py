"""The LeaderWorkerSet, whose pods are held to Kubernetes' schemas and whose arguments to vLLM and to each other."""

import re
from pathlib import Path

import kubernetes_validate
import pytest
from vllm.engine.arg_utils import AsyncEngineArgs

from tests.deploy.manifests import of_kind
from tests.deploy.test_gke import OLDEST_KUBERNETES
from tests.deployments import config_folder, deploy
from tests.flagship import flagship_config
from tests.slices import describe_slice
from vllm_ironwood.plugin.config.deployment import size_pools

(SET,) = of_kind("gke-slice", "LeaderWorkerSet").values()
(SERVICE,) = of_kind("gke-slice", "Service").values()
GROUP = SET["spec"]["leaderWorkerTemplate"]
PODS = GROUP["leaderTemplate"]["spec"], GROUP["workerTemplate"]["spec"]
GUIDE = (Path(__file__).parents[2] / "docs/hosts.md").read_text()


@pytest.mark.parametrize(
    "resource", [SERVICE, *({"apiVersion": "v1", "kind": "Pod", "metadata": {}, "spec": pod} for pod in PODS)]
)
def test_each_resource_and_each_pod_meets_its_schema(resource):
    kubernetes_validate.validate(resource | {"metadata": {"name": "a"}}, OLDEST_KUBERNETES, strict=True)


def test_both_hosts_plan_the_same_bf16_397b_for_the_whole_slice(parse_serve, tmp_path):
    plans = []
    for host, pod in enumerate(PODS):
        (server,) = pod["containers"]
        topology = pod["nodeSelector"]["cloud.google.com/gke-tpu-topology"]
        devices = describe_slice(f"tpu7x:{topology}")
        assert 2 * server["resources"]["limits"]["google.com/tpu"] * GROUP["size"] == len(devices)
        known = {"LWS_GROUP_SIZE": GROUP["size"], "LWS_WORKER_INDEX": host, "LWS_LEADER_ADDRESS": "127.0.0.1"}
        args = parse_serve(*(re.sub(r"\$\((\w+)\)", r"{\1}", text).format(**known) for text in server["args"]))
        args.model = config_folder(tmp_path, flagship_config(fp8=False))
        args.reasoning_parser = ""
        args.skip_tokenizer_init = True
        config = AsyncEngineArgs.from_cli_args(args).create_engine_config(headless=args.headless)
        assert (config.parallel_config.world_size, config.parallel_config.node_rank_within_dp) == (2, host)
        deployment, mesh = deploy(config, devices)
        assert mesh.size == len(devices)
        plans.append((deployment, size_pools(config, deployment, on_tpu=True)))
    assert plans[0] == plans[1]


def test_the_follower_stays_while_the_leader_drains():
    leader, follower = (pod["containers"][0] for pod in PODS)
    (drain,) = (int(text.split("=")[1]) for text in leader["args"] if text.startswith("--shutdown-timeout"))
    leaves, stays = (server["lifecycle"]["preStop"]["sleep"]["seconds"] for server in (leader, follower))
    assert leaves + drain < stays < PODS[1]["terminationGracePeriodSeconds"]


def test_both_hosts_select_the_workload_policy_that_the_guide_creates_for_their_topology():
    name, topology = re.search(r"create workload-policy (\S+) .*?--accelerator-topology (\S+)", GUIDE, re.S).groups()
    assert f"--placement-policy {name} " in GUIDE
    for pod in PODS:
        assert pod["nodeSelector"] == {
            "cloud.google.com/gke-tpu-accelerator": "tpu7x",
            "cloud.google.com/gke-tpu-topology": topology,
            "cloud.google.com/placement-policy-name": name,
        }
