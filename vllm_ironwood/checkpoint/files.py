"""Decides which file holds each tensor.

The index decides. Without one, model.safetensors alone counts, and without that, the files that share no tensor.
"""

import json
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from vllm_ironwood.checkpoint import file_names
from vllm_ironwood.checkpoint.file_names import DRAFT_FILE, INDEX_FILE, WHOLE_FILE, NoWeights, model_files, shard_sets
from vllm_ironwood.checkpoint.headers import DamagedFile, Header, StoredTensor, read_each, read_headers
from vllm_ironwood.checkpoint.storage import FETCH_AGAIN, Storage, is_weights_file

DRAFT_TENSOR = re.compile(r"(?:^|\.)mtp\.")
HEAD_TENSOR = re.compile(r"(?:^|\.)lm_head\.")
MOST_NAMED = 8  # in the line that says what was passed over


@dataclass(frozen=True)
class Contents:
    tensors: dict[str, StoredTensor]
    files: list[str]  # a folder that holds only these gives the same tensors
    passed_over: list[str] = field(default_factory=list)  # tensors within `files`, then whole files
    draft_fault: str | None = None  # why a draft head beside the model was not taken; an error only if it is wanted

    def describe_passed_over(self) -> str | None:
        """One line for the log, or None if there is nothing to say."""
        if not self.passed_over:
            return None
        more = len(self.passed_over) - MOST_NAMED
        return f"Not loaded: {', '.join(self.passed_over[:MOST_NAMED])}{f' and {more} more' if more > 0 else ''}."


def find_contents(storage: Storage) -> Contents:
    """Read only the index and headers. Raise NoWeights if there are none, and ValueError for damage or doubt."""
    sizes = {file: size for file, size in storage.file_bytes().items() if is_weights_file(file)}
    weight_map = _index_in_force(storage, sizes)
    contents = _with_index(storage, sizes, weight_map) if weight_map else _without_index(storage, sizes)
    if not any(map(DRAFT_TENSOR.search, contents.tensors)):
        contents = _add_draft_head(storage, sizes, contents)
    if not any(map(HEAD_TENSOR.search, contents.tensors)):
        _refuse_stray_head(storage, sizes, contents)
    unused = sorted(sizes.keys() - contents.files, key=lambda file: (file.count("/"), file))
    return replace(contents, passed_over=contents.passed_over + unused)


def _index_in_force(storage: Storage, sizes: Mapping[str, int]) -> dict[str, str] | None:
    """Each tensor's file, or None if there is no index, or a later save has replaced all its shards."""
    if INDEX_FILE not in sizes:
        return None
    try:
        weight_map = _read_index(storage, sizes[INDEX_FILE])
    except DamagedFile:
        if [file for file in model_files(sizes) if not DRAFT_FILE.search(file)] == [WHOLE_FILE]:
            return None
        raise
    listed = set(weight_map.values())
    missing = sorted(listed - sizes.keys())
    unlisted = [file for file in model_files(sizes) if file not in listed]
    if not missing:
        if WHOLE_FILE in unlisted and _model_header(storage, WHOLE_FILE, sizes[WHOLE_FILE]):
            raise _two_saves(storage, WHOLE_FILE, f"the shards that {INDEX_FILE} lists, such as {min(listed)}")
        return weight_map
    whole_sets = [shards.present[0] for shards in shard_sets(unlisted) if not shards.missing]
    other_saves = [WHOLE_FILE] if WHOLE_FILE in unlisted else whole_sets
    if not other_saves:
        lack = _lacks_shards(storage, missing, total=len(listed))
        is_bare = isinstance(file_names.why_no_model(storage.location, sizes), NoWeights) and not model_files(sizes)
        raise NoWeights(lack) if is_bare else ValueError(lack)
    if left := [file for name, file in weight_map.items() if file in sizes and not DRAFT_TENSOR.search(name)]:
        raise _two_saves(storage, other_saves[0], f"some of the shards that {INDEX_FILE} lists, such as {min(left)}")
    return None


def _read_index(storage: Storage, size: int) -> dict[str, str]:
    index = read_each(storage, {INDEX_FILE: size})[INDEX_FILE]
    try:
        weight_map = json.loads(index)["weight_map"]
        paths = {file: posixpath.normpath(file) for file in set(weight_map.values())}
    except (ValueError, KeyError, TypeError, AttributeError):
        paths = {}
    if not paths:
        raise DamagedFile(f"{storage.location}/{INDEX_FILE} is not JSON with a weight_map; {FETCH_AGAIN}.")
    if outside := sorted(file for file, path in paths.items() if path.startswith(("/", "../"))):
        raise ValueError(
            f"{storage.location}/{INDEX_FILE} lists {outside[0]}, which is not a path within its folder; "
            "put the file, or a link to it, beside the index, and list it by its name."
        )
    return {name: paths[file] for name, file in weight_map.items()}


def _model_header(storage: Storage, file: str, size: int) -> Header | None:
    """None unless it holds a model. Its tensors may go by other names than the shards', so any but a draft's count."""
    try:
        header = read_headers(storage, {file: size})[file]
    except DamagedFile:
        return None
    return None if all(map(DRAFT_TENSOR.search, header)) else header


def _with_index(storage: Storage, sizes: Mapping[str, int], weight_map: Mapping[str, str]) -> Contents:
    """A tensor that the index omits is taken if only one shard has it. One that no shard has is left out."""
    headers = read_headers(storage, {file: sizes[file] for file in sorted(set(weight_map.values()))})
    kept = []
    passed_over = []
    for file, header in headers.items():
        stale = [name for name in header if weight_map.get(name, file) != file]
        for name in stale:
            if name not in headers[weight_map[name]]:
                raise ValueError(
                    f"{storage.location}/{INDEX_FILE} puts {name} in {weight_map[name]}, but it is in {file}. "
                    "The index and the shards are of different saves; keep only the files of one."
                )
        if stale:
            passed_over.append(f"{_some(stale)} in {file} (the index names another file)")
        kept.append({name: tensor for name, tensor in header.items() if weight_map.get(name, file) == file})
    tensors = _merge(storage, kept)
    if absent := weight_map.keys() - tensors.keys():
        passed_over.append(f"{_some(absent)} (in the index, but in no shard)")
    return Contents(tensors, [INDEX_FILE, *headers], passed_over)


def _without_index(storage: Storage, sizes: Mapping[str, int]) -> Contents:
    files = [WHOLE_FILE] if WHOLE_FILE in sizes else model_files(sizes)
    if not files:
        raise file_names.why_no_model(storage.location, sizes)
    sets = shard_sets(files)
    if len(sets) > 1:
        raise _two_saves(storage, sets[0].present[0], sets[1].present[0])
    if sets and (missing := sets[0].missing):
        raise ValueError(_lacks_shards(storage, missing, total=len(sets[0].present) + len(missing)))
    others = [file for file in files if not DRAFT_FILE.search(file)]
    needed = sets[0].present if sets else others or files
    headers = read_headers(storage, {file: sizes[file] for file in needed})
    for file in others:
        if file not in headers and (header := _model_header(storage, file, sizes[file])):
            headers[file] = header
    return Contents(_merge(storage, headers.values()), sorted(headers))


def _add_draft_head(storage: Storage, sizes: Mapping[str, int], contents: Contents) -> Contents:
    """Trainers drop the head, and people copy it back in a file that no index lists."""
    unused = set(model_files(sizes)) - set(contents.files)
    other_saves = {file for shards in shard_sets(unused) for file in shards.present}
    headers, faults = _readable_headers(storage, sizes, unused - other_saves)
    heads = {}
    passed_over = []
    for file, header in headers.items():
        head = {name: tensor for name, tensor in header.items() if DRAFT_TENSOR.search(name)}
        rest = header.keys() - head.keys()
        if head and not any(".layers." in name for name in rest):  # with layers, it is another save of the model
            heads[file] = head
            if rest:
                passed_over.append(f"{_some(rest)} in {file} (not of the draft head)")
    if not heads:
        reasons = (f"{file} may hold the draft head, but cannot be read: {fault}" for file, fault in faults.items())
        return replace(contents, draft_fault=next(reasons, None))
    try:
        tensors = contents.tensors | _merge(storage, heads.values())
    except ValueError as clash:
        return replace(contents, draft_fault=str(clash))
    return Contents(tensors, [*contents.files, *heads], contents.passed_over + passed_over)


def _refuse_stray_head(storage: Storage, sizes: Mapping[str, int], contents: Contents) -> None:
    """A tied model would be served with its embedding in place of a head that someone saved apart."""
    headers, _ = _readable_headers(storage, sizes, set(model_files(sizes)) - set(contents.files))
    for file, header in headers.items():
        if any(map(HEAD_TENSOR.search, header)) and not any(".layers." in name for name in header):
            raise ValueError(
                f"{storage.location} holds an lm_head in {file}, and a model without one in {contents.files[-1]}; "
                f"list both files in {INDEX_FILE}, or move the head out of the folder."
            )


def _readable_headers(
    storage: Storage, sizes: Mapping[str, int], files: Iterable[str]
) -> tuple[dict[str, Header], dict[str, Exception]]:
    """Also return why each of the others cannot be read."""
    headers: dict[str, Header] = {}
    faults: dict[str, Exception] = {}
    for file in sorted(files):
        try:
            headers |= read_headers(storage, {file: sizes[file]})
        except (ValueError, OSError) as error:
            faults[file] = error
    return headers, faults


def _merge(storage: Storage, headers: Iterable[Header]) -> Header:
    tensors: Header = {}
    for header in headers:
        if shared := header.keys() & tensors.keys():
            name = min(shared)
            raise ValueError(
                f"{storage.location} holds {name} in both {tensors[name].file} and {header[name].file}; move the "
                f"stale file out of the folder, or name the right one in {INDEX_FILE}."
            )
        tensors |= header
    return tensors


def _two_saves(storage: Storage, one: str, other: str) -> ValueError:
    return ValueError(
        f"{storage.location} holds two saves of the model: {one}, and {other}. "
        "Move the files of the one that you do not want out of the folder."
    )


def _lacks_shards(storage: Storage, missing: list[str], *, total: int) -> str:
    return f"{storage.location} lacks {len(missing)} of its {total} shards, first {missing[0]}; {FETCH_AGAIN}."


def _some(names: Collection[str]) -> str:
    return min(names) if len(names) == 1 else f"{len(names)} tensors such as {min(names)}"
