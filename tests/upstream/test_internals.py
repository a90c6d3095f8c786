"""The checks that `plugin/internals/` makes on import pass on the pinned vLLM, and fail on one that has changed."""

import pkgutil
import runpy
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import pytest
import vllm
from vllm.multimodal.media import MediaConnector

from vllm_ironwood.plugin import internals
from vllm_ironwood.plugin.internals import checks

FOLDER = Path(internals.__file__).parent
MODULES = [module.name for module in pkgutil.iter_modules([FOLDER]) if module.name != "checks"]
REMEDY = f"install vllm=={checks.PINNED_VLLM}"


def import_afresh(name):
    runpy.run_path(str(FOLDER / f"{name}.py"))


@dataclass
class Record:
    field: int

    def method(self):
        pass


class Holder(Record):
    def __init__(self, other):
        self.assigned = other.only_read


def test_the_errors_name_the_vllm_that_is_installed_for_the_tests():
    assert version("vllm").partition("+")[0] == checks.PINNED_VLLM


def test_methods_fields_and_instance_attributes_count_and_the_error_names_only_what_is_missing():
    with pytest.raises(ImportError, match=f"Holder has no only_read, other; {REMEDY}"):
        checks.require(Holder, "field", "only_read", "method", "assigned", "other")


def test_a_guard_whose_method_vllm_has_dropped_stops_the_import(monkeypatch):
    monkeypatch.delattr(MediaConnector, "_assert_url_in_allowed_media_domains")
    with pytest.raises(ImportError, match=f"MediaConnector has no _assert_url_in_allowed_media_domains; {REMEDY}"):
        import_afresh("media")


def test_a_hook_that_is_called_from_elsewhere_stops_the_import(monkeypatch, tmp_path):
    (tmp_path / "entrypoints").mkdir()
    (tmp_path / "entrypoints" / "llm.py").write_text("current_platform.is_xpu()")
    monkeypatch.setattr(vllm, "__file__", str(tmp_path / "__init__.py"))
    with pytest.raises(ImportError, match=rf"vllm/entrypoints/llm.py has no 'current_platform.is_tpu\(\)'; {REMEDY}"):
        import_afresh("callers")


@pytest.mark.parametrize("name", MODULES)
def test_each_module_checks_what_it_uses(monkeypatch, tmp_path, name):
    import_afresh(name)
    monkeypatch.setattr(checks, "_has", lambda *_: False)
    monkeypatch.setattr(vllm, "__file__", str(tmp_path / "__init__.py"))
    with pytest.raises(ImportError, match=REMEDY):
        import_afresh(name)
