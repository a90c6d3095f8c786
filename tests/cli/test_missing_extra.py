import os
import sys

from vllm_ironwood.cli.main import main


def test_a_command_without_the_servers_packages_names_the_extra(monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # the command sets variables
    monkeypatch.delitem(sys.modules, "vllm_ironwood.cli.plan", raising=False)
    monkeypatch.setitem(sys.modules, "tabulate", None)
    assert main(["plan", "Qwen/Qwen3.5-397B-A17B-FP8"]) == 1
    assert "pip install -c constraints.txt '.[server]'" in capsys.readouterr().err
