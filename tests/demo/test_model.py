"""The shipped checkpoint, and the training code against transformers."""

import json
from random import Random

import pytest
import torch

from training import loop
from training.batches import IGNORED, Lesson, draw_batch
from training.evaluate import answers_exactly, draft_acceptance
from training.export import write_checkpoint
from training.model import Model
from training.reference import Reference, read_weights
from vllm_ironwood.checkpoint.files import find_contents
from vllm_ironwood.checkpoint.inventory import as_stored
from vllm_ironwood.checkpoint.storage import Folder
from vllm_ironwood.demo import MODEL_FOLDER
from vllm_ironwood.demo.chats import Chat, copying, recall
from vllm_ironwood.specs.config import read_model


@pytest.fixture(scope="module")
def reference():
    return Reference(MODEL_FOLDER)


@pytest.fixture(scope="module")
def model():
    model = Model()
    model.load_state_dict(read_weights(MODEL_FOLDER))
    return model.requires_grad_(False)


def test_the_checkpoint_is_small_and_has_the_tensors_that_we_serve():
    assert sum(file.stat().st_size for file in MODEL_FOLDER.iterdir()) < 8e6
    spec = read_model(json.loads((MODEL_FOLDER / "config.json").read_text()))
    assert spec.quantization.method == "fp8"
    assert as_stored(spec, find_contents(Folder(MODEL_FOLDER)).tensors, with_draft=True) == spec


def test_it_recalls_facts_up_to_2000_tokens_back(reference):
    chats = [recall(Random(depth), depth_tokens=depth) for depth in range(100, 2001, 100)]
    assert sum(answers_exactly(reference, chat) for chat in chats) >= 19


def test_a_wrong_answer_is_not_counted(reference):
    chat = recall(Random(0), depth_tokens=50)
    assert answers_exactly(reference, chat)
    assert not answers_exactly(reference, Chat(chat.messages, chat.answer.removesuffix(".")))


def test_greedy_decoding_copies_across_a_page_and_ends_the_turn(reference):
    prompt, answer = reference.encode(copying(Random(0), tokens=140))
    output = reference.model.generate(torch.tensor([prompt]), max_new_tokens=200, do_sample=False)
    assert output[0, len(prompt) :].tolist() == answer


def test_drafts_are_mostly_right_and_sometimes_wrong(reference):
    first, _, third = draft_acceptance(reference, "test", lambda rng: copying(rng, tokens=200), places=60)
    assert 0.5 < third < first


def test_training_computes_the_logits_and_drafts_of_transformers(reference, model):
    batch = draw_batch(Random(0), Lesson(2, 192, quiz_fraction=0.5, drafts=3))
    logits = model(batch.tokens, batch.places, drafts=3)
    torch.testing.assert_close(model(batch.tokens, batch.places)[0], logits[0], atol=1e-3, rtol=0)
    for seq, (tokens, places) in enumerate(zip(batch.tokens.tolist(), batch.places.tolist(), strict=True)):
        torch.testing.assert_close(logits[0, seq], reference.logits(tokens)[places], atol=1e-3, rtol=0)
        for index in (0, 9):
            drafted = reference.draft_logits(tokens, reference.hidden(tokens), place=places[index], drafts=3)
            torch.testing.assert_close(logits[1:, seq, index], drafted, atol=1e-3, rtol=0)


def test_a_training_sequence_follows_the_chat_template_and_teaches_only_the_answer(reference):
    batch = draw_batch(Random(0), Lesson(1, 128, quiz_fraction=0))
    tokens = batch.tokens[0].tolist()
    request = reference.tokenizer.decode(tokens[3 : tokens.index(reference.tokenizer.eos_token_id)])
    prompt, answer = reference.encode(Chat([{"role": "user", "content": request}], request.partition("\n")[2]))
    assert tokens[: len(prompt + answer)] == prompt + answer
    assert batch.targets[0, 0, : len(answer)].tolist() == answer
    assert (batch.targets[0] != IGNORED).sum() < 64


def test_exporting_keeps_the_weights_to_fp8_precision(tmp_path):
    model = Model()
    write_checkpoint(model, tmp_path)
    torch.testing.assert_close(read_weights(tmp_path), dict(model.state_dict()), rtol=2**-4, atol=1e-5)
    for name in ("config.json", "tokenizer.json", "chat_template.jinja"):
        assert (tmp_path / name).read_text() == (MODEL_FOLDER / name).read_text()


def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    def train(steps, file):
        monkeypatch.setattr(loop, "LESSONS", [Lesson(1, 64, quiz_fraction=0.5, drafts=1)] * steps)
        return loop.train(tmp_path / file).state_dict()

    halfway = train(1, "resumed.pt")
    resumed = train(2, "resumed.pt")
    unbroken = train(2, "unbroken.pt")
    torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)
    assert not torch.equal(halfway["lm_head.weight"], resumed["lm_head.weight"])
