import re
from itertools import pairwise
from random import Random

import pytest
from tokenizers import Tokenizer

from training.chats import conversation
from vllm_ironwood.demo import MODEL_FOLDER
from vllm_ironwood.demo.chats import copying, count_tokens, recall

LONGEST_SENTENCE = 8


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.from_file(str(MODEL_FOLDER / "tokenizer.json"))


@pytest.mark.parametrize("depth", [1, 17, 300, 2000])
def test_the_fact_is_stated_once_at_its_depth_and_has_rivals(tokenizer, depth):
    for seed in range(20):
        chat = recall(Random(seed), depth_tokens=depth)
        notes, name, verb = re.fullmatch(r"(.*)What does (\w+) (\w+)\?", chat.messages[0]["content"]).groups()
        assert re.findall(rf"{name} {verb}s \w+\.", notes) == [chat.answer]
        assert depth <= len(tokenizer.encode(notes[notes.index(chat.answer) :])) < depth + LONGEST_SENTENCE
        assert len(set(re.findall(rf" {verb}s (\w+)\.", notes))) > 1
        assert len(re.findall(rf"{name} \w+s \w+\.", notes)) > 1


@pytest.mark.parametrize("tokens", [1, 300])
def test_the_text_to_copy_has_the_length_asked_for(tokenizer, tokens):
    chat = copying(Random(0), tokens=tokens)
    assert chat.messages == [{"role": "user", "content": "Repeat this:\n" + chat.answer}]
    assert count_tokens(chat.answer) == len(tokenizer.encode(chat.answer))
    assert tokens <= count_tokens(chat.answer) < tokens + LONGEST_SENTENCE


def test_each_turn_extends_the_last_and_can_be_answered_from_it():
    chats = conversation(Random(0), turns=30, turn_tokens=40)
    for earlier, chat in pairwise(chats):
        assert chat.messages[:-1] == [*earlier.messages, {"role": "assistant", "content": earlier.answer}]
        assert chat.answer == "Noted." or any(chat.answer in message["content"] for message in chat.messages[::2])


def test_a_seed_decides_the_chat():
    first, again, other = (recall(Random(seed), depth_tokens=100) for seed in (1, 1, 2))
    assert first == again
    assert first != other


def test_any_text_survives_the_tokenizer(tokenizer):
    text = "Wie spät ist es?  Alice drinks teas.\n\t木 🌲"
    assert tokenizer.decode(tokenizer.encode(text).ids) == text


def test_an_empty_chat_is_refused():
    with pytest.raises(ValueError, match="depth_tokens=0; use 1 or more"):
        recall(Random(0), depth_tokens=0)
