"""Which file holds each tensor, in a folder and on the hub."""

import json

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import load_file, save_file

from tests.checkpoint import stand_ins
from vllm_ironwood.checkpoint.file_names import INDEX_FILE, NoWeights
from vllm_ironwood.checkpoint.files import find_contents
from vllm_ironwood.checkpoint.headers import DTYPES
from vllm_ironwood.checkpoint.hub import open_repository
from vllm_ironwood.checkpoint.storage import FETCH_AGAIN, Folder, Read

WHOLE, OLD, ADAPTER, MTP = (f"{stem}.safetensors" for stem in ("model", "model_old", "adapter_model", "model-mtp"))
ONE, TWO = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
ONLY = "model.safetensors-00001-of-00001.safetensors"  # as Qwen names its shards
A = "model.layers.0.weight"
B = "lm_head.weight"
HEAD = "mtp.fc.weight"
NORM = "mtp.norm.weight"
SHARDS = {ONE: [A], TWO: [B]}
SPLIT = {A: ONE, B: TWO}
INDEXED = SHARDS | {INDEX_FILE: SPLIT}
UNSPLIT = {A: WHOLE, B: WHOLE}
DAMAGED = b"version https://git-lfs"
DANGLING = None


def write(folder, files):
    """A list is a file's tensors, and a dict an index. No two tensors have the same values."""
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(0)
    for file, held in files.items():
        path = folder / file
        path.parent.mkdir(exist_ok=True)
        if held is DANGLING:
            path.symlink_to(folder / "gone")
        elif isinstance(held, list):
            save_file({name: random.random(1000, np.float32) for name in held}, path)
        else:
            path.write_bytes(held if isinstance(held, bytes) else json.dumps({"weight_map": held}).encode())
    return Folder(folder)


def values(storage, tensor):
    out = np.empty(tensor.shape, DTYPES[tensor.dtype])
    storage.read([Read(tensor.file, tensor.offset_bytes, out.view(np.uint8))])
    return out


LOADS = {  # the files, where each tensor is taken from, and what is reported
    "an index": (INDEXED, SPLIT, []),
    "stale copies in listed shards": (INDEXED | {ONE: [A, B], TWO: [A, B]}, SPLIT, [f"{B} in {ONE}", f"{A} in {TWO}"]),
    "a stray copy": (INDEXED | {"zz.safetensors": [B]}, SPLIT, ["zz.safetensors"]),
    "damaged strays": (INDEXED | {WHOLE: DAMAGED, OLD: DANGLING}, SPLIT, [WHOLE, OLD]),
    "unlisted shards of another count": (INDEXED | {ONLY: [HEAD, B]}, SPLIT, [ONLY]),
    "a tensor that the index omits": (INDEXED | {TWO: [B, HEAD]}, SPLIT | {HEAD: TWO}, []),
    "a tensor only in the index": (SHARDS | {INDEX_FILE: SPLIT | {HEAD: TWO}}, SPLIT, [f"{HEAD} (in the index"]),
    "a byte order mark": (SHARDS | {INDEX_FILE: json.dumps({"weight_map": SPLIT}).encode("utf-8-sig")}, SPLIT, []),
    "paths in the index": (
        {ONE: [A], f"b/{TWO}": [B], INDEX_FILE: {A: f"./{ONE}", B: f"b/{TWO}"}},
        {A: ONE, B: f"b/{TWO}"},
        [],
    ),
    "an index of the whole file": ({WHOLE: [A, B], INDEX_FILE: UNSPLIT}, UNSPLIT, []),
    "a stale index and a whole file": ({WHOLE: [A, B], INDEX_FILE: SPLIT}, UNSPLIT, [INDEX_FILE]),
    "a damaged index and a whole file": ({WHOLE: [A, B], INDEX_FILE: b"{"}, UNSPLIT, [INDEX_FILE]),
    "a stale index and new shards": (SHARDS | {INDEX_FILE: {A: ONLY, B: ONLY}}, SPLIT, [INDEX_FILE]),
    "a stale index whose draft head is left": (
        {WHOLE: [A, B], MTP: [HEAD], INDEX_FILE: SPLIT | {HEAD: MTP}},
        UNSPLIT | {HEAD: MTP},
        [INDEX_FILE],
    ),
    "a whole file and what training left": (
        {WHOLE: [A, B], OLD: [A, B, HEAD], ADAPTER: ["lora_A"], f"checkpoint-500/{WHOLE}": [A], "optimizer.pt": b""},
        UNSPLIT,
        [ADAPTER, OLD, "optimizer.pt", f"checkpoint-500/{WHOLE}"],
    ),
    "a whole file and shards": (SHARDS | {WHOLE: [A, B]}, UNSPLIT, [ONE, TWO]),
    "shards and what training left": (
        SHARDS | {ADAPTER: ["lora_A"], OLD: DAMAGED, "optimizer.safetensors": [A], f"._{ONE}": DAMAGED},
        SPLIT,
        [ADAPTER, OLD, "optimizer.safetensors"],
    ),
    "an index under another name": (SHARDS | {"a.safetensors.index.json": SPLIT}, SPLIT, ["a.safetensors.index.json"]),
    "shards counted from zero": ({"0-of-1.safetensors": [A]}, {A: "0-of-1.safetensors"}, []),
    "files that share no tensor": ({OLD: [A], "b.safetensors": [B]}, {A: OLD, B: "b.safetensors"}, []),
    "a draft head beside an index": (INDEXED | {MTP: [HEAD], OLD: DAMAGED}, SPLIT | {HEAD: MTP}, [OLD]),
    "a draft head beside shards": (SHARDS | {MTP: [HEAD]}, SPLIT | {HEAD: MTP}, []),
    "a draft head with other tensors": (
        {WHOLE: [A, B], "model_extra_tensors.safetensors": [HEAD, B]},
        UNSPLIT | {HEAD: "model_extra_tensors.safetensors"},
        [f"{B} in model_extra_tensors"],
    ),
    "a draft head in shards": (
        SHARDS | {"mtp-1-of-2.safetensors": [HEAD], "mtp-2-of-2.safetensors": [NORM]},
        SPLIT | {HEAD: "mtp-1-of-2.safetensors", NORM: "mtp-2-of-2.safetensors"},
        [],
    ),
    "a second draft head": ({WHOLE: [A, HEAD], MTP: [HEAD]}, {A: WHOLE, HEAD: WHOLE}, [MTP]),
}


@pytest.mark.parametrize("case", LOADS)
def test_each_tensor_comes_from_the_right_file_and_the_rest_is_reported(tmp_path, case):
    files, holders, reported = LOADS[case]
    folder = write(tmp_path, files)
    contents = find_contents(folder)
    assert {name: tensor.file for name, tensor in contents.tensors.items()} == holders
    for name, file in holders.items():
        np.testing.assert_array_equal(values(folder, contents.tensors[name]), load_file(tmp_path / file)[name])
    for entry, start in zip(contents.passed_over, reported, strict=True):
        assert entry.startswith(start)
    for file in files.keys() - contents.files:
        (tmp_path / file).unlink()
    assert find_contents(folder).tensors == contents.tensors


REFUSALS = {  # the files, and what the message says
    "a whole file and indexed shards": (INDEXED | {WHOLE: [A, B]}, [WHOLE, INDEX_FILE, ONE]),
    "the same under other prefixes": (INDEXED | {WHOLE: [f"language_model.{A}"]}, [WHOLE, INDEX_FILE, ONE]),
    "a whole file and some indexed shards": ({WHOLE: [A, B], TWO: [B], INDEX_FILE: SPLIT}, [WHOLE, TWO]),
    "new shards and some indexed ones": ({ONLY: [A, B], TWO: [B], INDEX_FILE: SPLIT}, [ONLY, TWO]),
    "two copies that the index omits": (INDEXED | {ONE: [A, NORM], TWO: [B, NORM]}, [NORM, ONE, TWO]),
    "an index of another save": (SHARDS | {INDEX_FILE: {A: TWO, B: ONE}}, [A, ONE, TWO]),
    "two sets": (SHARDS | {ONLY: [A, B]}, [ONE, ONLY]),
    "a tensor in two shards": (SHARDS | {TWO: [A, B]}, [A, ONE, TWO]),
    "shards and an old copy": (SHARDS | {OLD: [A, B]}, [TWO, OLD]),
    "an index that climbs out": ({ONE: [A], INDEX_FILE: {A: f"a/../../{ONE}"}}, [f"a/../../{ONE}", "within"]),
    "an absolute path": ({ONE: [A], INDEX_FILE: {A: f"/{ONE}"}}, [f"/{ONE}", "within"]),
    "only an adapter": ({ADAPTER: ["lora_A"], "training_args.bin": b""}, [ADAPTER, "merge_and_unload"]),
    "only PyTorch's format": ({"pytorch_model.bin": b""}, ["pytorch_model.bin", "save_pretrained"]),
    "only GGUF": ({"q4.gguf": b""}, ["q4.gguf", "GGUF"]),
    "only a subfolder": ({f"checkpoint-500/{WHOLE}": [A]}, ["checkpoint-500/", "serve that folder"]),
    "a listed shard is gone": ({ONE: [A], INDEX_FILE: SPLIT}, ["lacks 1 of its 2", TWO, FETCH_AGAIN]),
    "an unlisted shard is gone": ({ONE: [A]}, ["lacks 1 of its 2", TWO, FETCH_AGAIN]),
    "the shards are gone, an old copy is not": ({OLD: [A, B], INDEX_FILE: SPLIT}, ["lacks 2 of its 2", FETCH_AGAIN]),
    "a dangling shard": (INDEXED | {TWO: DANGLING}, [TWO, "link", FETCH_AGAIN]),
    "a dangling whole file": ({WHOLE: DANGLING, OLD: [A, B]}, [WHOLE, "link", FETCH_AGAIN]),
    "an empty index": (SHARDS | {INDEX_FILE: {}}, [INDEX_FILE, FETCH_AGAIN]),
    "a damaged index of unknown shards": (SHARDS | {WHOLE: [A, B], INDEX_FILE: {A: 1}}, [INDEX_FILE, FETCH_AGAIN]),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_doubt_and_damage_are_refused_by_name_and_only_damage_asks_for_another_copy(tmp_path, case):
    files, words = REFUSALS[case]
    with pytest.raises(ValueError) as refusal:
        find_contents(write(tmp_path, files))
    assert [word for word in words if word not in str(refusal.value)] == []
    assert (FETCH_AGAIN in str(refusal.value)) == (FETCH_AGAIN in words)
    assert not isinstance(refusal.value, NoWeights)


@pytest.mark.parametrize("files", [{}, {INDEX_FILE: SPLIT}, {"training_args.bin": b""}])
def test_a_folder_without_weights_has_an_error_of_its_own(tmp_path, files):
    with pytest.raises(NoWeights):
        find_contents(write(tmp_path, files | {"config.json": b"{}"}))


@pytest.mark.parametrize("heads", [{MTP: [HEAD], "mtp.safetensors": [HEAD]}, {MTP: DAMAGED}])
def test_a_doubtful_draft_head_is_left_out_with_its_fault_and_the_model_loads(tmp_path, heads):
    contents = find_contents(write(tmp_path, INDEXED | heads))
    assert contents.tensors.keys() == {A, B}
    assert all(f" {file}" in f" {contents.draft_fault}" for file in heads)


def test_what_was_passed_over_takes_one_short_line(tmp_path):
    assert find_contents(write(tmp_path, INDEXED)).describe_passed_over() is None
    line = find_contents(write(tmp_path, {f"{number}.gguf": b"" for number in range(10)})).describe_passed_over()
    assert line.startswith("Not loaded: 0.gguf, 1.gguf, ")
    assert line.endswith("7.gguf and 2 more.")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Its `open` opens the repository, with a cache that starts empty."""
    folder = write(tmp_path / "repository", INDEXED | {"mtp[1].safetensors": [HEAD], OLD: [A, B], "a.bin": b"0"})
    with stand_ins.serving(stand_ins.Hub, folder.path) as server:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://{server.address}")
        template = f"http://{server.address}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        server.open = lambda name=stand_ins.REPOSITORY: open_repository(name, cache_dir=tmp_path / "cache", token=False)
        server.contents = find_contents(folder)
        yield server


def test_a_head_that_was_saved_apart_from_a_model_without_one_is_refused_with_both_files(tmp_path):
    with pytest.raises(ValueError, match=f"an lm_head in head.safetensors, and a model without one in {WHOLE}"):
        find_contents(write(tmp_path, {WHOLE: [A], "head.safetensors": [B]}))


def test_the_hub_gives_every_header_and_sends_no_weights(hub):
    assert find_contents(hub.open()) == hub.contents
    assert 0 < sum(length for path, length in hub.sent if path.endswith(".safetensors")) < 1000  # a tensor has 4,000


def test_only_the_needed_files_are_downloaded_once_and_from_the_commit_of_the_headers(hub):
    repository = hub.open()
    hub.commit = "2" * 40
    folder = repository.download(find_contents(repository).files)
    assert {path.name: path.read_bytes() for path in folder.path.iterdir()} == {
        file: (hub.folder / file).read_bytes() for file in (INDEX_FILE, ONE, TWO, "mtp[1].safetensors")
    }
    assert {path.split("/")[4] for path in hub.asked if "/resolve/" in path} == {stand_ins.COMMIT}
    assert find_contents(folder).tensors == hub.contents.tensors
    hub.asked.clear()
    assert repository.download(hub.contents.files) == folder
    np.testing.assert_array_equal(values(repository, hub.contents.tensors[A]), load_file(hub.folder / ONE)[A])
    assert not hub.asked


def test_a_shard_whose_blob_left_the_cache_is_downloaded_again(hub):
    (hub.open().download(hub.contents.files).path / ONE).resolve().unlink()
    assert find_contents(hub.open().download(hub.contents.files)).tensors == hub.contents.tensors


@pytest.mark.parametrize("fault", ["offline", "hangs up", 503, 401])
def test_a_cached_model_opens_without_the_hub_and_another_is_refused(hub, monkeypatch, fault):
    folder = hub.open().download(hub.contents.files)
    if fault == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    elif fault == "hangs up":
        monkeypatch.setattr(stand_ins.Hub, "answer", lambda self, *_: setattr(self, "close_connection", True))
    else:
        monkeypatch.setattr(stand_ins.Hub, "answer", lambda self, *_: self.refuse(fault, "No."))
    repository = hub.open()
    assert find_contents(repository).tensors == hub.contents.tensors
    assert repository.download(hub.contents.files) == folder
    with pytest.raises(ValueError, match="Cannot get Example/Other from the Hugging Face hub"):
        hub.open("Example/Other")


def test_a_server_that_ignores_ranges_gives_the_right_bytes(hub, monkeypatch):
    monkeypatch.setattr(stand_ins.Hub, "send_file", lambda self, path, _: self.send(200, path.read_bytes()))
    repository = hub.open()
    np.testing.assert_array_equal(
        values(repository, find_contents(repository).tensors[A]), load_file(hub.folder / ONE)[A]
    )


@pytest.mark.parametrize(
    ("status", "length", "span"), [(206, 8, "bytes 0-7/*"), (206, 7, "bytes 8-15/*"), (200, 8, ""), (200, 99, "")]
)
def test_a_server_that_sends_other_bytes_is_refused(hub, monkeypatch, status, length, span):
    monkeypatch.setattr(
        stand_ins.Hub, "send_file", lambda self, *_: self.send(status, bytes(length), {"Content-Range": span})
    )
    with pytest.raises(ValueError, match=f"The server sent .* of {ONE}"):
        hub.open().read([Read(ONE, 8, np.empty(8, np.uint8))])
