"""What becomes of a flag or a request's field: it is honoured, harmless or refused."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property


@dataclass(frozen=True)
class Support:
    """Exact names, with spaces between them. tests/upstream fails on one that vLLM has added or removed."""

    honoured: str = ""  # only where the plugin needs these names; tests/upstream/honoured.py has the others
    harmless: Mapping[str, str] = field(default_factory=dict)  # by the reason why they change no result
    refused: Mapping[str, str] = field(default_factory=dict)  # by the reason that the user is given

    @cached_property
    def harmless_names(self) -> list[str]:
        return " ".join(self.harmless.values()).split()

    @cached_property
    def why_refused(self) -> dict[str, str]:
        return {name: reason for reason, names in self.refused.items() for name in names.split()}

    @cached_property
    def names(self) -> list[str]:
        return " ".join([self.honoured, *self.harmless.values(), *self.refused.values()]).split()
