"""Import-time checks of vLLM's internals. Without them, an override of a renamed method would silently never run."""

import dis
import inspect
from pathlib import Path
from typing import Any

import vllm

PINNED_VLLM = "0.36.0"


def require(owner: Any, *names: str) -> None:
    """Raise ImportError unless the class or module has each name, as a method, a field or an instance attribute."""
    if missing := [name for name in names if not _has(owner, name)]:
        raise _mismatch(f"{owner.__name__} has no {', '.join(missing)}")


def require_source(path: str, *snippets: str) -> None:
    """Raise ImportError unless this file of vLLM's holds each snippet. The file is read, not imported."""
    file = Path(vllm.__file__).parent / path
    source = file.read_text(encoding="utf-8") if file.is_file() else ""
    if missing := [snippet for snippet in snippets if snippet not in source]:
        raise _mismatch(f"vllm/{path} has no {', '.join(map(repr, missing))}")


def _has(owner: Any, name: str) -> bool:
    return hasattr(owner, name) or any(name in _instance_attributes(cls) for cls in getattr(owner, "__mro__", ()))


def _instance_attributes(cls: type[Any]) -> set[str]:
    """The fields that the class annotates, and the attributes that its `__init__` assigns."""
    init = inspect.unwrap(cls.__init__)
    instructions = dis.get_instructions(init) if inspect.isfunction(init) else ()
    return {*inspect.get_annotations(cls), *(step.argval for step in instructions if step.opname == "STORE_ATTR")}


def _mismatch(fault: str) -> ImportError:
    return ImportError(
        f"vllm-ironwood relies on internals of vLLM {PINNED_VLLM}, and in the installed {vllm.__version__} {fault}; "
        f"install vllm=={PINNED_VLLM}."
    )
