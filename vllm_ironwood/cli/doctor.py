"""`ironwood doctor`: runs every kernel against its reference, on the TPU if there is one, and writes a report."""

import json
import sys
from functools import partial
from pathlib import Path

import jax

from vllm_ironwood.doctor.report import as_markdown, describe_host, make_report
from vllm_ironwood.doctor.survey import SMALL_DEVICES, Finding, examine, plan_survey
from vllm_ironwood.plugin.config.devices import find_devices


def run_doctor(*, path: Path, as_json: bool) -> bool:
    """Return whether every check passed."""
    cases = plan_survey(_devices())
    host = describe_host(list(cases[0].mesh.devices.flat))
    findings = list(map(Finding.unfinished, cases))

    def save() -> None:
        try:
            path.write_text(as_markdown(make_report(host, findings)), encoding="utf-8")
        except OSError as error:
            raise OSError(f"Cannot write {path}: {error.strerror}; name another file with --report.") from error

    def publish() -> bool:
        report = make_report(host, findings)
        print(json.dumps(report, indent=1) if as_json else as_markdown(report))
        print(f"The report is in {path}.", file=sys.stderr)
        return report["passed"]

    def end_with(index: int, finding: Finding) -> None:
        findings[index] = finding
        print(finding.note, file=sys.stderr)
        save()
        publish()

    # A kernel can halt the process, so the file is complete up to the check that is running.
    save()
    where = "on the TPU" if host["mode"] == "tpu" else "in the interpreter, with no TPU"
    print(f"Checking {where}. A kernel that runs for {cases[0].run_seconds} s ends the command.", file=sys.stderr)
    for index, case in enumerate(cases):
        row = findings[index]
        print(f"{index + 1} of {len(cases)}: {row.kernel}, {row.formats}, {row.step}", file=sys.stderr, flush=True)
        findings[index] = examine(case, on_hang=partial(end_with, index))
        save()
    return publish()


def _devices() -> list[jax.Device]:
    try:
        return find_devices(SMALL_DEVICES)
    except RuntimeError as error:
        raise ValueError(
            "JAX cannot open its devices. Only one process can hold a TPU, so stop any server first; or set "
            f"JAX_PLATFORMS=cpu to use the interpreter. JAX says: {error}"
        ) from error
