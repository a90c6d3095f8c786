"""New weights over those that the devices hold, with no engine. A fresh load of the same weights is the judge."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from vllm.distributed.weight_transfer.sparse_disk_engine import save_sparse_patches
from vllm.distributed.weight_transfer.sparse_nccl_engine import SparseWeightPatch

from tests.checkpoint.loaded import assert_same_weights, compile_once, configure, load, load_configured, numbers_by_path
from tests.oracle import read_shards, write_checkpoint, write_shards
from tests.recipes import RECIPES
from tests.small import TINY
from tests.updates.trainers import trained
from vllm_ironwood.checkpoint.files import find_contents
from vllm_ironwood.checkpoint.in_memory import Arrivals, Memory
from vllm_ironwood.checkpoint.load import loading_programs
from vllm_ironwood.checkpoint.patches import Patched, with_patches_of
from vllm_ironwood.checkpoint.resident import ResidentWeights
from vllm_ironwood.checkpoint.storage import Folder, Read
from vllm_ironwood.checkpoint.update import Section, ServedModel
from vllm_ironwood.model.shapes import Shapes
from vllm_ironwood.plugin.worker.checkpoint import may_tie_embeddings
from vllm_ironwood.plugin.worker.tensors import named_arrays

EXACT = "--dtype float32"
FP8_ERROR = 2**-4  # half of the step between numbers with three bits of mantissa


class Served:
    def __init__(self, folder, flags=EXACT):
        config, deployment, mesh = configure(folder, flags)
        weights = load_configured(config, deployment, mesh)
        shapes = Shapes(deployment, mesh)
        programs = {name: compile_once(name, lower) for name, lower in loading_programs(deployment, mesh).items()}
        self.resident = ResidentWeights(weights, jax.tree.map(lambda own: own.format, weights), shapes, programs)
        self.model = ServedModel(shapes, may_tie=may_tie_embeddings(config))

    def at_once(self, tensors):
        memory = Memory()
        for pair in named_arrays(tensors):
            memory.add(*pair)
        update = self.model.plan(memory, self.model.rename(memory.header), required=[Section.TEXT])
        self.resident.place(memory, update.tensors, update.pieces)
        return self.resident.for_steps()

    def in_turn(self, tensors):
        arrivals = Arrivals(self.model)
        self.most_kept_bytes = 0
        for name, array in named_arrays(tensors):
            pieces = arrivals.add(name, array)
            self.resident.place(arrivals.memory, arrivals.tensors, pieces)
            arrivals.release(name, pieces)
            self.most_kept_bytes = max(self.most_kept_bytes, sum(arrivals.memory.file_bytes().values()))
        rest = arrivals.rest(required=[Section.TEXT])
        self.resident.place(arrivals.memory, rest.tensors, rest.pieces)
        return self.resident.for_steps()


def saved(checkpoint, tensors, **changes):
    folder = checkpoint.folder / "saved"
    folder.mkdir()
    config = {key: value for key, value in checkpoint.config.items() if key != "quantization_config"}
    (folder / "config.json").write_text(json.dumps(config | changes))
    write_shards({name: tensor.clone() for name, tensor in tensors.items()}, folder)
    return folder


@pytest.mark.parametrize(
    ("fp8", "flags"),
    [
        (True, EXACT),
        pytest.param(False, f"{EXACT} --quantization fp8 -dp 2 -tp 2", marks=pytest.mark.thorough),
        pytest.param(True, "-tp 2", marks=pytest.mark.thorough),
    ],
)
def test_unquantised_weights_are_quantised_on_the_way_as_at_a_start_with_the_flag(tmp_path, fp8, flags):
    old = write_checkpoint(tmp_path, fp8=fp8, **TINY)
    first = load(tmp_path, flags)[1]
    tensors = trained(old, seed=1).model.state_dict()
    served = Served(tmp_path, flags)
    expected = load(saved(old, tensors), f"{flags} --quantization fp8")[1]
    assert_same_weights(served.in_turn(tensors), expected)
    assert served.most_kept_bytes < sum(tensor.nbytes for tensor in tensors.values()) / 20
    assert_same_weights(served.in_turn(read_shards(tmp_path)), first)
    assert_same_weights(served.at_once(tensors), expected)


@pytest.mark.thorough
@pytest.mark.parametrize("recipe", ["compressed_channel", "compressed_tensor", "compressed_int4", "gptq"])
def test_a_server_of_another_format_takes_unquantised_weights_and_its_own_again(tmp_path, recipe):
    old = write_checkpoint(tmp_path, recipe=RECIPES[recipe], **TINY)
    tensors = trained(old, seed=1).model.state_dict()
    served = Served(tmp_path)
    found = numbers_by_path(served.in_turn(tensors))
    for path, true in numbers_by_path(load(saved(old, tensors), EXACT)[1]).items():
        np.testing.assert_allclose(found[path], true, rtol=FP8_ERROR, atol=np.abs(true).max() * 1e-5, err_msg=path)
    assert_same_weights(served.in_turn(read_shards(tmp_path)), load(tmp_path, EXACT)[1])


@pytest.mark.thorough
def test_weights_that_are_held_in_4_bits_are_replaced_only_by_such(tmp_path):
    old = write_checkpoint(tmp_path, recipe=RECIPES["modelopt"], **TINY)
    served = Served(tmp_path)
    with pytest.raises(ValueError, match="is unquantised, and the server holds it as NVFP4; send them in the formats"):
        served.at_once(old.model.state_dict())
    with pytest.raises(ValueError, match="is F32, not U8; send them in the formats"):
        served.in_turn(old.model.state_dict())
    assert_same_weights(served.in_turn(read_shards(tmp_path)), load(tmp_path, EXACT)[1])


@pytest.mark.parametrize("stores_both", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_tied_embeddings_may_come_under_either_name_or_both(tmp_path, stores_both):
    old = write_checkpoint(tmp_path, tie_word_embeddings=True, **TINY)
    served = Served(saved(old, old.model.state_dict()) if stores_both else tmp_path)
    names = "model.embed_tokens.weight", "lm_head.weight"
    for seed, left_out in enumerate((*names, None)):
        for offset, send in enumerate((served.at_once, served.in_turn)):
            tensors = trained(old, seed=2 * seed + offset).model.state_dict()
            vocabulary = send({name: own for name, own in tensors.items() if name != left_out}).vocabulary
            tables = jax.tree.leaves(vocabulary)
            assert len(tables) == 1 + stores_both
            for table in tables:
                np.testing.assert_array_equal(np.asarray(table)[: len(tensors[names[0]])], tensors[names[0]])
    if not stores_both:
        with pytest.raises(ValueError, match=r"lm_head\.weight differs from model\.embed_tokens\.weight"):
            served.at_once(tensors | {names[1]: tensors[names[1]] + 1})


@pytest.mark.thorough
def test_the_kv_caches_scales_stay_unless_the_update_has_others(tmp_path):
    old = write_checkpoint(tmp_path, **TINY)
    tensors = old.model.state_dict()
    names = [f"model.layers.1.self_attn.{kind}_scale" for kind in "kv"]
    folder = saved(old, tensors | dict.fromkeys(names, torch.tensor(0.5)))
    served = Served(folder, "--kv-cache-dtype fp8")
    for send in (served.at_once, served.in_turn):
        for scale in (2.0, 3.0):
            send(tensors | dict.fromkeys(names, torch.tensor(scale)))
            assert np.asarray(send(tensors).attention.key_scale.values).item() == scale


def patch_of(name, before, after):
    indices = (before != after).flatten().nonzero()[:, 0]
    return SparseWeightPatch(name=name, indices=indices, values=after.flatten()[indices], full_shape=tuple(after.shape))


def test_any_range_of_a_patched_checkpoint_reads_as_if_the_trainer_had_saved_it_whole(tmp_path):
    torch.manual_seed(0)
    tensors = {"a": torch.randn(7, 9), "b": torch.randn(40).bfloat16(), "c": torch.randn(5), "d": torch.randn(30)}
    save_file(tensors, tmp_path / "model.safetensors")
    stored = find_contents(Folder(tmp_path)).tensors
    patches = {}
    for version, names in enumerate(("ab", "bd", "", "abd"), 1):
        later = {name: tensors[name] + (torch.rand(tensors[name].shape) < 0.4) for name in names}
        file = save_sparse_patches([patch_of(name, tensors[name], later[name]) for name in names], tmp_path, version)
        patches = with_patches_of(file, patches, stored)
        tensors |= later
    save_file(tensors, tmp_path / "whole")
    whole = (tmp_path / "whole").read_bytes()
    spans = np.sort(np.random.default_rng(0).integers(len(whole) + 1, size=(300, 2)))
    reads = [Read("model.safetensors", start, np.empty(end - start, np.uint8)) for start, end in spans.tolist()]
    Patched(Folder(tmp_path), stored, patches).read(reads)
    assert [read.out.tobytes() for read in reads] == [whole[start:end] for start, end in spans]


def test_a_patch_that_is_not_of_the_checkpoint_is_refused(tmp_path):
    save_file({"a": torch.zeros(4)}, tmp_path / "model.safetensors")
    stored = find_contents(Folder(tmp_path)).tensors
    good = patch_of("a", torch.zeros(4), torch.ones(4))
    faults = {
        "which the checkpoint does not have": replace(good, name="b"),
        r"as F32 \[2, 2\], and it is F32 \[4\]": replace(good, full_shape=(2, 2)),
        "as BF16": replace(good, values=good.values.bfloat16()),
    }
    for version, (reason, patch) in enumerate(faults.items()):
        with pytest.raises(ValueError, match=reason):
            with_patches_of(save_sparse_patches([patch], tmp_path, version), {}, stored)
    with pytest.raises(ValueError, match="is no sparse_disk/1 file"):
        with_patches_of(tmp_path / "model.safetensors", {}, stored)
    with pytest.raises(ValueError, match="publish each version"):
        with_patches_of(tmp_path / "absent", {}, stored)
