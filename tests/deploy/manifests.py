"""Builds the manifests with the part of kustomize that they use, so that the tests need no such program.

`deploy/lint.sh` holds this to the real one: kustomize build FOLDER | python -m tests.deploy.manifests FOLDER
"""

import copy
import functools
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import yaml

DEPLOY = Path(__file__).parents[2] / "deploy"
FOLDERS = sorted(path.parent.name for path in DEPLOY.glob("*/kustomization.yaml"))
LEADER_WORKER_SET = "leaderworkerset.sigs.k8s.io"
KINDS_WITHOUT_PODS = {"NetworkPolicy", "PersistentVolumeClaim", "PodMonitoring", "Service", "StorageClass"}


@dataclass(frozen=True)
class Pod:
    name: str
    labels: dict
    spec: dict | None = None
    namespace: str = "ironwood"

    @property
    def container(self):
        (container,) = self.spec["containers"]
        return container

    @property
    def serves_http(self):
        return "command" not in self.container and "--headless" not in self.container["args"]

    def launch(self, *, key):
        """The arguments and the environment that the kubelet would give it, on loopback and with this API key."""
        environment = {}
        for variable in self.container.get("env", ()):
            source = variable.get("valueFrom", {})
            if "value" in variable:
                environment[variable["name"]] = variable["value"]
            elif source.get("fieldRef") == {"fieldPath": "status.podIP"}:
                environment[variable["name"]] = "127.0.0.1"
            elif not source["secretKeyRef"].get("optional"):
                assert source["secretKeyRef"] == {"name": "api-key", "key": "key"}
                environment[variable["name"]] = key
        known = environment | {"LWS_GROUP_SIZE": "2", "LWS_LEADER_ADDRESS": "127.0.0.1"}
        known["LWS_WORKER_INDEX"] = self.labels.get(f"{LEADER_WORKER_SET}/worker-index")
        arguments = [re.sub(r"\$\((\w+)\)", lambda name: known[name[1]], text) for text in self.container["args"]]
        return arguments, environment


@functools.cache
def build(folder):
    """The resources of a folder under deploy/, without their namespace."""
    folder = DEPLOY / folder
    kustomization = yaml.safe_load((folder / "kustomization.yaml").read_text())
    resources = []
    for name in kustomization["resources"]:
        path = folder / name
        resources += build(path) if path.is_dir() else yaml.safe_load_all(path.read_text())
    for patch in kustomization.get("patches", ()):
        changes = yaml.safe_load(patch.get("patch") or (folder / patch["path"]).read_text())
        target = patch.get("target") or _identity(changes)
        if isinstance(changes, list):
            resources = [_patched(one, changes) if _is_target(one, target) else one for one in resources]
        else:
            assert changes["$patch"] == "delete"
            resources = [one for one in resources if not _is_target(one, target)]
    return resources


def of_kind(folder, kind):
    return {one["metadata"]["name"]: one for one in build(folder) if one["kind"] == kind}


def pods_of(folder):
    """One pod for each template, by name."""
    return {pod.name: pod for resource in build(folder) for pod in _pods(resource)}


def servers():
    """Every pod that runs an API server, by its folder and name."""
    pods = {f"{folder}/{name}": pod for folder in FOLDERS for name, pod in pods_of(folder).items()}
    return {name: pod for name, pod in pods.items() if pod.serves_http}


def _pods(resource):
    kind = resource["kind"]
    name = resource["metadata"]["name"]
    if kind in KINDS_WITHOUT_PODS:
        return []
    spec = resource["spec"]
    if kind == "LeaderWorkerSet":  # its controller adds the labels
        return [
            Pod(
                f"{name}-{role}",
                {f"{LEADER_WORKER_SET}/name": name, f"{LEADER_WORKER_SET}/worker-index": str(index)},
                spec["leaderWorkerTemplate"][f"{role}Template"]["spec"],
            )
            for index, role in enumerate(("leader", "worker"))
        ]
    template = spec["jobTemplate"]["spec"]["template"] if kind == "CronJob" else spec["template"]
    return [Pod(name, template.get("metadata", {}).get("labels", {}), template["spec"])]


def _identity(resource):
    return {"kind": resource["kind"], "name": resource["metadata"]["name"]}


def _is_target(resource, target):
    return all(re.fullmatch(pattern, _identity(resource)[key]) for key, pattern in target.items())


def _patched(resource, changes):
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


if __name__ == "__main__":
    ours = build(Path(sys.argv[1]).resolve())
    theirs = list(yaml.safe_load_all(sys.stdin))
    for resource in theirs:
        resource["metadata"].pop("namespace", None)
    if different := [_identity(one) for one in ours + theirs if one not in ours or one not in theirs]:
        sys.exit(f"The tests build {different} otherwise than kustomize does; correct {__file__}.")
