"""What the TPU compiler last accepted, by hash. docs/testing.md describes record.json.

python -m tests.compile.record    # `make record`: marks every changed case as not compiled
"""

import json
import re
from contextlib import contextmanager
from pathlib import Path

from tests.compile.kernel_cases import KERNEL_CASES
from tests.compile.program_cases import PROGRAM_CASES

RECORD = Path(__file__).with_name("record.json")
CASES = KERNEL_CASES | PROGRAM_CASES
(PINNED_LIBTPU,) = re.findall(r'"libtpu==(.*?)"', (Path(__file__).parents[2] / "pyproject.toml").read_text())
NEVER_ACCEPTED = {"accepted": None, "libtpu": None}


def read():
    return json.loads(RECORD.read_text())


def write(record):
    lines = (f" {json.dumps(name)}: {json.dumps(entry)}" for name, entry in record.items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def marked(entry, present):
    """The entry for code whose hash is now `present`. What the compiler accepted stays as it is."""
    accepted = {key: entry[key] for key in NEVER_ACCEPTED}
    return (
        accepted if accepted == {"accepted": present, "libtpu": PINNED_LIBTPU} else accepted | {"not_compiled": present}
    )


@contextmanager
def verdict_on(name, *, libtpu):
    """Around the compile of a case. Its hash is withdrawn first, since a compiler that fails may end the process."""
    present = CASES[name].hash()
    entry = read().get(name, NEVER_ACCEPTED)
    write(read() | {name: marked(NEVER_ACCEPTED if entry["accepted"] == present else entry, present)})
    yield
    write(read() | {name: marked({"accepted": present, "libtpu": libtpu}, present)})


def mark_changes():
    before = read()
    after = {name: marked(before.get(name, NEVER_ACCEPTED), case.hash()) for name, case in CASES.items()}
    write(after)
    for name, entry in after.items():
        if entry != before.get(name):
            print(f"{name}: {'not compiled' if 'not_compiled' in entry else 'again as the compiler accepted it'}")


if __name__ == "__main__":
    mark_changes()
