"""Parse libtpu's dump of one operation: a bundle of instructions per cycle, and the slots that each one fills."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

BRANCH_CYCLES = 7  # a branch takes effect after its own bundle and six more

_COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)
_CALL = re.compile(r"= (?:inlined_)?call [^/;]*/\* %(\S+) = .*?\*/")
_GENERAL_DMA = re.compile(r"dma\.general([^;\n]*?)/\* (\w+)-to-(\w+)")
_BUNDLE = re.compile(r"^ *(?:0x[0-9a-f]+|0) +(?:[A-Z]{2})?: *>* *\{(.*)\}", re.MULTILINE)
_BRANCH = re.compile(r"sbr\.rel.*? target bundleno = (\d+)")


@dataclass(frozen=True)
class Region:
    """A loop's body, or the code that a branch may skip."""

    label: str  # L2.1 is the first loop inside the second; L2.1/P3 is the third branch in that loop
    start: int
    stop: int
    is_loop: bool
    children: list["Region"] = field(default_factory=list)

    def walk(self, depth: int = 0) -> Iterator[tuple[int, "Region"]]:
        yield depth, self
        for child in self.children:
            yield from child.walk(depth + 1)

    def own_bundles(self) -> list[int]:
        """Those that are in none of its children."""
        edges = [self.start, *(edge for child in self.children for edge in (child.start, child.stop)), self.stop]
        return [index for start, stop in zip(edges[::2], edges[1::2], strict=True) for index in range(start, stop)]


@dataclass(frozen=True)
class Listing:
    bundles: list[list[str]]  # each cycle's instructions
    slots: np.ndarray  # int[cycles, kinds of slot]: how many are busy
    capacity: dict[str, int]  # by kind of slot, in the order of the columns
    root: Region


def read_listing(bundles_file: Path) -> Listing:
    """Read a `packed-bundles-post-ra` file, and the table of slot use beside it."""
    # Only comments say what a call calls, and between which memories a strided or remote DMA copies.
    text = _GENERAL_DMA.sub(r"dma.\2_to_\3\1/*", _CALL.sub(r"= inlined_call \1", bundles_file.read_text()))
    text = _COMMENT.sub("", text)
    bundles = [[part.strip() for part in bundle.split(";;") if part.strip()] for bundle in _BUNDLE.findall(text)]
    stem = re.sub(r"-\d+-packed-bundles-post-ra\.txt$", "", bundles_file.name)
    (table,) = [path for path in bundles_file.parent.glob("*utilization.txt") if path.name.startswith(stem + "-")]
    _, names, sizes, _, *rows = table.read_text().splitlines()
    capacity = dict(zip(names.split(", "), map(int, sizes.split()), strict=True))
    slots = np.array([row.split() for row in rows], dtype=np.int64).reshape(-1, len(capacity))
    if len(slots) != len(bundles):
        raise ValueError(f"{bundles_file.name} has {len(bundles)} bundles but slot use for {len(slots)}.")
    return Listing(bundles, slots, capacity, _find_regions(bundles))


def count_from_runs(listing: Listing, runs: Mapping[str, float]) -> np.ndarray:
    """How often each bundle runs, given how often regions do. A branch that is left out is never skipped."""
    regions = [region for _, region in listing.root.walk()]
    if unknown := sorted(runs.keys() - {region.label for region in regions}):
        raise ValueError(f"The schedule has no region {', '.join(unknown)}; print it and update the case's runs.")
    counts = np.ones(len(listing.bundles))
    for region in regions:
        if region.label in runs:
            counts[region.start : region.stop] = runs[region.label]
        elif region.is_loop and counts[region.start]:
            raise ValueError(f"Loop {region.label} has no count; add it to the case's runs.")
    return counts


def _find_regions(bundles: list[list[str]]) -> Region:
    spans = []
    for index, bundle in enumerate(bundles):
        for target in map(int, _BRANCH.findall(" ".join(bundle))):
            after = min(index + BRANCH_CYCLES, len(bundles))
            if target != after:
                spans.append((target, after, True) if target <= index else (after, target, False))

    root = Region("all", 0, len(bundles), is_loop=False)
    open_regions = [root]
    seen = dict[str, int]()
    for start, stop, is_loop in sorted(spans, key=lambda span: (span[0], -span[1], span[2])):
        while start >= open_regions[-1].stop:
            open_regions.pop()
        loop = next((region.label for region in reversed(open_regions) if region.is_loop), None)
        prefix = (f"{loop}." if loop else "L") if is_loop else (f"{loop}/P" if loop else "P")
        seen[prefix] = seen.get(prefix, 0) + 1
        # A branch out of a loop skips the rest of its body.
        region = Region(f"{prefix}{seen[prefix]}", start, min(stop, open_regions[-1].stop), is_loop)
        open_regions[-1].children.append(region)
        open_regions.append(region)
    return root
