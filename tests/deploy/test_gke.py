"""The manifests, held to Kubernetes' schemas, to vLLM and to each other."""

import copy
import json
import re
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from vllm import envs

from vllm_ironwood.plugin.config.settings import Settings

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "deploy/gke"
FILES = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())["resources"]
RESOURCES = [resource for name in FILES for resource in yaml.safe_load_all((FOLDER / name).read_text())]
BY_KIND = {resource["kind"]: resource for resource in RESOURCES}
TEMPLATE = BY_KIND["Deployment"]["spec"]["template"]
POD = TEMPLATE["spec"]
(SERVER,) = POD["containers"]
ENV = {variable["name"]: variable for variable in SERVER["env"]}
DOCKERFILE = (ROOT / "Dockerfile").read_text()
OLDEST_KUBERNETES = "1.34"  # the first whose GKE has Ironwood


@pytest.fixture(scope="module")
def served(serve):
    assert "command" not in SERVER
    assert json.loads(re.search(r"^ENTRYPOINT (.*)", DOCKERFILE, re.M)[1]) == ["vllm", "serve"]
    return serve(*SERVER["args"])


def test_kustomize_takes_every_file():
    assert {path.name for path in FOLDER.iterdir()} == {*FILES, "kustomization.yaml"}


@pytest.mark.parametrize("resource", [r for r in RESOURCES if r["kind"] != "PodMonitoring"], ids=lambda r: r["kind"])
def test_each_resource_meets_its_schema(resource):
    kubernetes_validate.validate(resource, OLDEST_KUBERNETES, strict=True)


def test_the_schemas_catch_a_misspelt_field():
    deployment = copy.deepcopy(BY_KIND["Deployment"])
    deployment["spec"]["template"]["spec"]["containers"][0]["startupProbe"]["failureTreshold"] = 1
    with pytest.raises(kubernetes_validate.ValidationError, match="failureTreshold"):
        kubernetes_validate.validate(deployment, OLDEST_KUBERNETES, strict=True)


@pytest.mark.parametrize("pod", [POD, BY_KIND["CronJob"]["spec"]["jobTemplate"]["spec"]["template"]["spec"]])
def test_each_pod_takes_a_whole_ironwood_host(pod):
    assert pod["nodeSelector"] == {
        "cloud.google.com/gke-tpu-accelerator": "tpu7x",
        "cloud.google.com/gke-tpu-topology": "2x2x1",
    }
    assert [(each["image"], each["resources"]["limits"]["google.com/tpu"]) for each in pod["containers"]] == [
        (SERVER["image"], 4)
    ]


def test_the_arguments_fit_the_397b_on_the_host_at_its_whole_context(served):
    _, config, deployment, memory = served
    assert (deployment.ranks, deployment.kernels) == (8, "pallas")
    assert config.model_config.max_model_len == 262144
    assert (memory.pages - 1) * deployment.paged.page_tokens >= config.model_config.max_model_len


def test_running_requests_can_finish_before_the_pod_is_killed(served):
    args, config, _, _ = served
    assert args.api_server_count == 1 and config.shutdown_timeout > 0
    assert (
        SERVER["lifecycle"]["preStop"]["sleep"]["seconds"] + config.shutdown_timeout
        < POD["terminationGracePeriodSeconds"]
    )


def test_the_service_the_scraper_and_the_probes_reach_the_server(served):
    ports = {port["name"]: port["containerPort"] for port in SERVER["ports"]}
    service = BY_KIND["Service"]["spec"]
    monitoring = BY_KIND["PodMonitoring"]["spec"]
    probes = [SERVER[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")]
    named = [service["ports"][0]["targetPort"], monitoring["endpoints"][0]["port"], *(p["port"] for p in probes)]
    assert {ports[name] for name in named} == {served[0].port}
    assert service["selector"] == TEMPLATE["metadata"]["labels"]
    assert monitoring["selector"]["matchLabels"] == TEMPLATE["metadata"]["labels"]


def test_weights_and_programs_are_on_a_volume_that_the_images_user_can_write(served):
    claim = {"claimName": BY_KIND["PersistentVolumeClaim"]["metadata"]["name"]}
    (volume,) = (volume["name"] for volume in POD["volumes"] if volume.get("persistentVolumeClaim") == claim)
    (mount,) = (mount["mountPath"] for mount in SERVER["volumeMounts"] if mount["name"] == volume)
    assert Path(ENV["HF_HOME"]["value"]).is_relative_to(mount)
    assert Path(Settings.of(served[1]).compile_cache).is_relative_to(mount)
    user, group = map(int, re.search(r"^USER (\d+):(\d+)$", DOCKERFILE, re.M).groups())
    assert user != 0 and group == POD["securityContext"]["fsGroup"]


def test_the_guide_creates_each_secret_and_the_server_needs_its_key():
    created = re.findall(r"create secret generic (\S+) --from-literal=(\w+)=", (ROOT / "docs/gke.md").read_text())
    secrets = {name: ENV[name]["valueFrom"]["secretKeyRef"] for name in ("HF_TOKEN", "VLLM_API_KEY")}
    assert {(secret["name"], secret["key"]) for secret in secrets.values()} == set(created)
    assert "VLLM_API_KEY" in envs.environment_variables and not secrets["VLLM_API_KEY"].get("optional")
