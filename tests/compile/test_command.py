import json
import os
import subprocess
import sys
from unittest import mock

import pytest

from tests.deployments import config_folder
from tests.flagship import flagship_config
from tests.oracle import DENSE
from tests.small import small_config
from vllm_ironwood.cli.main import main


@pytest.fixture(autouse=True)
def _keep_the_environment():
    with mock.patch.dict(os.environ):
        yield


@pytest.mark.compiler
def test_json_alone_is_on_standard_output_and_lists_every_program(tmp_path):
    folder = config_folder(tmp_path, small_config() | DENSE)
    flags = ["-dp", "2", "--max-num-seqs", "2", "--max-num-batched-tokens", "16", "--json"]
    command = [os.path.join(os.path.dirname(sys.executable), "ironwood"), "compile", folder, *flags]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    programs = {program["name"]: program for program in report["programs"]}
    assert list(programs) == ["forward_16", "sample", "logprobs", "set_rules", "set_masks", "set_pages"]
    assert programs["forward_16"]["pallas_calls"] >= 4
    assert programs["forward_16"]["collectives"] == 2  # the embeddings, and which prompts have failed
    assert all(program["hbm_bytes"] > 0 and program["compile_seconds"] >= 0 for program in programs.values())
    assert report["requests_that_fit"] == 4


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "does not fit. Each device needs 10"),
        (["--topology", "tpu7x:wide"], "one Ironwood host is tpu7x:2x2x1"),
        (["--block-size", "16"], "ironwood compile: vllm-ironwood cannot use --block-size 16"),
    ],
)
def test_a_deployment_that_cannot_work_exits_with_one_line(tmp_path, capsys, flags, message):
    assert main(["compile", config_folder(tmp_path, flagship_config(fp8=False)), *flags]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_without_libtpu_the_command_names_the_extra(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "libtpu", None)
    assert main(["compile", config_folder(tmp_path, flagship_config())]) == 1
    assert "needs libtpu; install this package with its [tpu] extra" in capsys.readouterr().err.splitlines()[-1]
