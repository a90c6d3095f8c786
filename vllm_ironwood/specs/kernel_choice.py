"""The `kernels` setting: one name for all operations, or an object with a name for each."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

KernelsName = Literal["pallas", "reference", "interpret"]
Operation = Literal[
    "project",
    "gated_delta",
    "paged_attention",
    "routed_experts",
    "vision_attention",
    "reduce_scatter",
    "all_reduce",
    "all_to_all",
]

OPERATIONS: tuple[Operation, ...] = get_args(Operation)
DEFAULT = "default"  # the key for the operations that are not named
UNCHECKED = "unchecked"  # the Pallas kernel, without its check at start-up
NAMES = (*get_args(KernelsName), UNCHECKED)


@dataclass(frozen=True)
class KernelChoice:
    """A device runs either compiled kernels or interpreted ones, so a choice is one name and its exceptions."""

    kernels: KernelsName | None = None  # None leaves it to the hardware
    references: tuple[Operation, ...] = ()
    unchecked: tuple[Operation, ...] = ()

    @classmethod
    def read(cls, setting: Any) -> "KernelChoice":
        """Settings that mean the same give equal choices, and so share their stored programs."""
        given = setting if isinstance(setting, dict) else {DEFAULT: setting}
        _check(given)
        is_interpreted = "interpret" in given.values()
        default = given.get(DEFAULT, "reference" if is_interpreted else None)
        names = {operation: given.get(operation, default) for operation in OPERATIONS}
        references = tuple(operation for operation, name in names.items() if name == "reference")
        unchecked = tuple(operation for operation, name in names.items() if name == UNCHECKED)
        if references == OPERATIONS:
            return cls("reference")
        if is_interpreted:
            return cls("interpret", references)
        return cls("pallas" if unchecked or "pallas" in names.values() else None, references, unchecked)

    def setting(self) -> str | dict[str, str]:
        """What `read` takes, on hardware that runs these kernels."""
        if self.kernels == "reference" or set(self.references) == set(OPERATIONS):
            return "reference"
        default = {DEFAULT: "interpret"} if self.kernels == "interpret" else {}
        return default | dict.fromkeys(self.unchecked, UNCHECKED) | dict.fromkeys(self.references, "reference")

    def __str__(self) -> str:
        parts = [str(self.kernels)]
        if self.references and self.kernels != "reference":
            parts.append(f"the reference for {', '.join(self.references)}")
        if self.unchecked:
            parts.append(f"no check at start-up for {', '.join(self.unchecked)}")
        return "; ".join(parts)


def _check(given: dict[str, Any]) -> None:
    for key, name in given.items():
        if key not in (DEFAULT, *OPERATIONS):
            keys = ", ".join((DEFAULT, *OPERATIONS))
            raise ValueError(f"Unknown key {key!r} in 'kernels' in --additional-config; the keys are {keys}.")
        if name not in NAMES:
            where = "'kernels'" if key == DEFAULT else f"{key!r} in 'kernels'"
            raise ValueError(
                f"Unknown value {name!r} for {where} in --additional-config; choose from {', '.join(NAMES)}."
            )
    if "interpret" in given.values() and (compiled := {"pallas", UNCHECKED}.intersection(given.values())):
        raise ValueError(
            f"""'kernels' in --additional-config cannot mix "{min(compiled)}", which needs a TPU, with "interpret", """
            'which needs a CPU; change one of them to "reference".'
        )
