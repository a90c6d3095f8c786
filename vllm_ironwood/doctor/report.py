"""The doctor's report, as JSON and as Markdown. It holds no environment variable, host name or folder."""

import math
import platform
import re
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from importlib import metadata
from typing import Any

import jax
from tabulate import tabulate

from vllm_ironwood.costs.memory import gib
from vllm_ironwood.doctor.faults import flag_for
from vllm_ironwood.doctor.survey import Finding
from vllm_ironwood.specs import KernelChoice

FORMAT_VERSION = 1
PACKAGES = ("vllm-ironwood", "vllm", "jax", "jaxlib", "libtpu")
NOTE_CHARACTERS = 2000
FOLDERS = re.compile(r"(?<![\w.])~?(/[^\s/'\"]+)+/")

ON_TPU = (
    "The kernels ran on the TPU, at the shapes of one layer of Qwen3.5-397B. A time is the median of one device's "
    "whole program, by its own clock. A floor is arithmetic: the bytes or the matrix work at the chip's peak."
)
INTERPRETED = (
    "**No TPU was used.** The kernels ran in JAX's TPU interpreter on the CPU, at small shapes. That checks their "
    "logic, and says nothing of the compiler, the hardware or speed, so nothing was timed."
)


def describe_host(devices: Sequence[jax.Device]) -> dict[str, Any]:
    on_tpu = devices[0].platform == "tpu"
    extents = (len(set(axis)) for axis in zip(*(device.coords for device in devices), strict=True)) if on_tpu else ()
    return {
        "mode": "tpu" if on_tpu else "interpreter",
        "versions": {name: _version(name) for name in PACKAGES} | {"python": platform.python_version()},
        "topology": "x".join(map(str, extents)) or None,
        "devices": [
            {
                "id": device.id,
                "kind": device.device_kind,
                "chip": list(device.coords) if on_tpu else None,
                "core": device.core_on_chip if on_tpu else None,
                "hbm_bytes": (device.memory_stats() or {}).get("bytes_limit"),
            }
            for device in devices
        ],
    }


def make_report(host: dict[str, Any], findings: Sequence[Finding]) -> dict[str, Any]:
    passed = all(finding.result == "ok" for finding in findings)
    return {"format_version": FORMAT_VERSION, "passed": passed, **host, "checks": list(map(_check, findings))}


def as_markdown(report: dict[str, Any]) -> str:
    checks = report["checks"]
    results = Counter(check["result"] for check in checks)
    verdict = f"**{'Passed' if report['passed'] else 'Not passed'}:** "
    verdict += ", ".join(f"{count} {result}" for result, count in results.items()) + "."
    if workarounds := [(check["kernel"], check["way_on"]) for check in checks if check["way_on"]]:
        verdict += f" To serve all the same, use `{flag_for(workarounds, KernelChoice(), {})}`."
    if results["unfinished"]:
        verdict += " Unless a note says that a kernel hangs, the command was last in the first unfinished check."
    devices = [
        (device["id"], device["kind"], device["chip"], device["core"], device["hbm_bytes"] and gib(device["hbm_bytes"]))
        for device in report["devices"]
    ]
    parts = [
        "# ironwood doctor",
        verdict,
        ON_TPU if report["mode"] == "tpu" else INTERPRETED,
        "## Versions",
        _table([("report format", FORMAT_VERSION), *report["versions"].items()], "name", "version"),
        "## Devices",
        f"Topology: {report['topology'] or 'none, simulated'}",
        _table(devices, "id", "kind", "chip", "core", "HBM"),
        "## Kernels",
        _table(list(map(_row, checks)), "kernel", "formats", "step", "result", "error", "limit", "µs", "floor, µs"),
    ]
    for check in checks:
        if check["note"]:  # indented, so that nothing in it is read as Markdown
            heading = f"### {check['kernel']}, {check['formats']}, {check['step']}"
            parts += [heading, textwrap.indent(check["note"], "    ")]
    return "\n\n".join(parts) + "\n"


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _check(finding: Finding) -> dict[str, Any]:
    fields = asdict(finding) | {"note": FOLDERS.sub(".../", finding.note)[:NOTE_CHARACTERS]}
    if finding.error == math.inf:  # which JSON cannot say
        fields |= {"error": None, "note": f"{fields['note']} It is not finite, or is not zero where it should be."}
    return fields


def _row(check: dict[str, Any]) -> tuple:
    errors = (None if check[key] is None else f"{check[key]:.1e}" for key in ("error", "limit"))
    times = (None if check[key] is None else f"{check[key] * 1e6:,.1f}" for key in ("seconds", "floor_seconds"))
    return check["kernel"], check["formats"], check["step"], check["result"], *errors, *times


def _table(rows: list[tuple], *headers: str) -> str:
    return tabulate(rows, headers, tablefmt="github", missingval="-", disable_numparse=True)
