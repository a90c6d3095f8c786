"""Buckets, through their real client."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.checkpoint import stand_ins
from tests.checkpoint.loaded import load_configured
from tests.deployments import deploy
from vllm_ironwood.checkpoint.files import find_contents
from vllm_ironwood.checkpoint.inventory import find_tensors
from vllm_ironwood.checkpoint.pieces import plan_batches
from vllm_ironwood.checkpoint.read import read_batches
from vllm_ironwood.checkpoint.storage import Folder, Read
from vllm_ironwood.checkpoint.streamer import open_streamer
from vllm_ironwood.plugin.config.command_line import serve_config

URL = f"gs://{stand_ins.BUCKET}/qwen"


@pytest.fixture
def folder(checkpoint, tmp_path):
    return Path(shutil.copytree(checkpoint.folder, tmp_path / "bucket" / "qwen"))


@pytest.fixture(autouse=True)
def bucket(folder, tmp_path, monkeypatch):
    """`folder` is at URL. No test here runs without it, so that none can reach Google."""
    with stand_ins.serving(stand_ins.CloudStorage, folder.parent) as server:
        for name, value in stand_ins.google_variables(server).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr("vllm.transformers_utils.runai_utils.get_cache_dir", lambda: tmp_path / "cache")
        yield server
    assert all("/storage/v1/" in path for path in server.asked)


def load(model, flags=""):
    """From another thread, as the worker does."""
    config = serve_config(str(model), ["-dp", "8", "--language-model-only", *flags.split()])
    with ThreadPoolExecutor() as thread:
        return thread.submit(load_configured, config, *deploy(config, jax.devices())).result()


def test_the_streamer_gives_the_same_weights_from_a_bucket_and_from_a_folder(folder, monkeypatch):
    expected = jax.tree.leaves(load(folder))
    monkeypatch.delattr(Folder, "read")
    for streamed in (load(URL + "/"), load(folder, "--load-format runai_streamer")):
        for ours, true in zip(jax.tree.leaves(streamed), expected, strict=True):
            assert ours.sharding == true.sharding
            assert np.asarray(ours).tobytes() == np.asarray(true).tobytes()


def test_a_head_that_was_trained_apart_from_a_tied_embedding_is_served_from_a_bucket(checkpoint, folder):
    (folder / "config.json").write_text(json.dumps(checkpoint.config | {"tie_word_embeddings": True}))
    assert not deploy(serve_config(URL, ["--language-model-only"]), jax.devices())[0].model.tied_embeddings


def test_scales_share_their_reads(folder):
    deployment, mesh = deploy(serve_config(str(folder), ["--language-model-only"]), jax.devices())
    stored = find_tensors(find_contents(Folder(folder)).tensors, deployment.model, deployment.weights)
    reads = []

    class Counting:
        read = staticmethod(reads.extend)

    batches = plan_batches(stored, deployment, mesh)
    (piece,) = [p for batch in batches for p in batch if (p.path, p.layer) == ("feed_forward.experts.up", 0)]
    next(read_batches(Counting, stored, [[piece]]))
    assert len(piece.arrays["scales"].names) == 16
    assert len(reads) <= 16 + 3  # the experts' values, and their scales in each of the three files


def test_configuring_fetches_no_weights_and_serves_under_the_url(bucket):
    model = serve_config(URL, []).model_config
    assert (model.served_model_name, model.model_weights, model.tokenizer) == (URL, URL, model.model)
    assert Path(model.model, "tokenizer.json").exists()
    assert not any(".safetensors?" in path for path in bucket.asked)
    assert serve_config(URL, ["--load-format", "dummy"]).load_config.load_format == "dummy"


def test_a_second_server_neither_disturbs_a_reader_of_the_copy_nor_keeps_a_removed_file(folder):
    (folder / "chat_template.jinja").write_text("old")
    copy = Path(serve_config(URL, []).model_config.model)
    (folder / "chat_template.jinja").unlink()
    (folder / "tokenizer_config.json").write_text("{}")
    with (copy / "tokenizer_config.json").open() as opened_before:
        serve_config(URL, [])
        assert "chat_template" in json.load(opened_before)
    assert (copy / "tokenizer_config.json").read_text() == "{}"
    assert not (copy / "chat_template.jinja").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gs://absent/qwen", "Cannot read gs://absent/qwen; check the path.*bucket does not exist"),
        (f"gs://{stand_ins.PRIVATE_BUCKET}/qwen", "credentials may list and read it.*403"),
        (URL[:-1], "holds no config.json"),
        (f"{URL} --tokenizer {URL}2", "qwen2 holds no tokenizer_config.json"),
        (f"{URL} --load-format safetensors", "Remove --load-format safetensors"),
        (f"{URL} --revision main", "Remove --revision"),
        (URL.replace("gs", "GS"), "start it with gs://"),
    ],
)
def test_a_bucket_that_cannot_be_served_stops_the_start(arguments, message):
    model, *flags = arguments.split()
    with pytest.raises(ValueError, match=message):
        serve_config(model, flags)


@pytest.mark.parametrize("missing", ["runai_model_streamer", "runai_model_streamer_gcs"])
def test_a_missing_streamer_is_named_before_any_request(bucket, monkeypatch, missing):
    monkeypatch.setattr("vllm_ironwood.checkpoint.streamer.find_spec", lambda name: name != missing)
    with pytest.raises(ValueError, match=r"install this package with its \[gcs\] extra"):
        serve_config(URL, [])
    assert not bucket.asked


@pytest.mark.parametrize(
    ("keep", "message"),
    [
        (None, "qwen lacks 1 of its 3 shards, first model-1"),
        (-1, "qwen/model-1.safetensors is truncated, at"),
        (0, "qwen/model-1.safetensors is truncated, or is not"),
    ],
)
def test_a_faulty_shard_in_a_bucket_is_refused_with_its_fault(folder, keep, message):
    shard = folder / "model-1.safetensors"
    shard.unlink() if keep is None else shard.write_bytes(shard.read_bytes()[:keep])
    with pytest.raises(ValueError, match=message):
        load(URL)


def test_a_shard_that_shrinks_or_goes_during_the_load_is_not_taken_for_zeros(folder):
    (folder / "short").write_bytes(bytes(99))
    with open_streamer(URL) as streamer:
        for file in ("short", "gone"):
            with pytest.raises(ValueError, match=f"Cannot read {URL}"):
                streamer.read([Read(file, 0, np.empty(100, np.uint8))])
    with pytest.raises(ValueError, match="short got shorter"):
        Folder(folder).read([Read("short", 0, np.empty(100, np.uint8))])
