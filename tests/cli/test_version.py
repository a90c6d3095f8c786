"""`ironwood --version`."""

import subprocess
import sys
import tomllib
from pathlib import Path

SCRIPT = """
import atexit, sys
from vllm_ironwood.cli.main import main
atexit.register(lambda: print(*sys.modules))
main(["--version"])
"""


def test_it_prints_the_packages_version_and_imports_neither_jax_nor_vllm():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    printed, modules = done.stdout.splitlines()
    assert printed == f"ironwood {project['version']}"
    assert not {"jax", "vllm", "torch", "transformers"} & set(modules.split())
