"""The pilot file, the trace, and the requests that come of them."""

import json
import re
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from tests.pilot.endpoints import pilot_settings, recall
from vllm_ironwood.demo import MODEL_FOLDER
from vllm_ironwood.pilot.prompts import Request, read_trace
from vllm_ironwood.pilot.settings import Pilot, read_pilot
from vllm_ironwood.pilot.workload import Workload

EXAMPLES = Path(__file__).parents[2] / "examples"


def capitalised(text):
    return re.sub(r'(?m)^([ -]*[a-z_]+)(?=:| =)|"[a-z_]+"(?=:)|"user"|(?<=kind: )\w+', lambda key: key[0].upper(), text)


def read(path):
    return read_trace(path, max_tokens=9) if path.suffix == ".jsonl" else read_pilot(path)


def workload_of(folder=EXAMPLES, **settings):
    usual = {"quality": {"generated_questions": 1}}
    return Workload.of(Pilot.model_validate(pilot_settings(**usual | settings)), folder=folder)


@pytest.mark.parametrize("name", ["pilot.yaml", "trace.toml", "trace.jsonl"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_reads_the_same(tmp_path, name, encoding):
    clean = (EXAMPLES / name).read_text()
    assert capitalised(clean) != clean
    (tmp_path / name).write_bytes(f"\n{capitalised(clean)}".replace("\n", "\r\n \r\n").encode(encoding))
    assert read(tmp_path / name) == read(EXAMPLES / name)


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("  turns:", "  truns:", "workload.agents: unknown key 'truns'; did you mean 'turns'?"),
        ("error_budget: 1%", "colour: red", "unknown key 'colour'; the keys here are name, workload"),
        ("5.40", "-5.40", "endpoints #2 price.optimistic: should be greater than 0 (it is -5.4)"),
        ("5.40", ".nan", "price.optimistic: should be a finite number"),
        ("5.40", "15.40", "the optimistic price is above the conservative one"),
        ("60%", "60", "endpoints #1 utilisation: should be from 0 to 1, or a percentage such as 90% (it is 60)"),
        ("kind: agents", "kind: agent", "fixed, agents or trace; it has 'agent'"),
        ("[1, 4, 8]", "[1, 0]", "concurrency #2: should be greater than 0"),
        ("repeats: 4", "repeats: 0", "repeats: should be from 1 to 50 (it is 0)"),
        ("repeats: 4", "repeats: 51", "repeats: should be from 1 to 50 (it is 51)"),
        ("repeats: 4", "repeats: 2.5", "repeats: should be a valid integer"),
        ("questions: 300", "questions: 0", "quality.generated_questions: should be from 1 to 10,000 (it is 0)"),
        ("questions: 300", "questions: 10001", "should be from 1 to 10,000 (it is 10001)"),
        ("questions: 300", "questions: 300\n  path: own.jsonl", "remove path or generated_questions"),
        ("chips: 1", "chips: true", "endpoints #1: chips cannot be true"),
        ("    chips: 1\n", "", "endpoints #1 chips: is missing"),
        ("  turns: 6", "  turns: 6\n  turns: 7", 'line 9: found duplicate key "turns"'),
        ("  turns: 6", "  turns: 6\n  Turns: 7", "'Turns' is given twice"),
        ("name: Candidate", "name: Today", "two endpoints are named 'Today'"),
        ("region: local", "region: 1.10", "region: should be text; put it in quotes"),
        ("operator_dollars_per_hour: 100", "", "add operator_dollars_per_hour"),
        ("    recovery_minutes: 20\n", "", "add recovery_minutes to 'Candidate'"),
        ("http://", "", "endpoints #1 url: should be of the form http://HOST:PORT"),
        ("http://", "http://me:sesame@", "may hold no password"),
        ("region: local", "api_key_env: sk-sesame", "not the key itself"),
        ("region: local", "api_key: sesame", "did you mean 'api_key_env'?"),
    ],
)
def test_a_mistake_in_the_pilot_file_is_named(tmp_path, before, after, message):
    (path := tmp_path / "pilot.yaml").write_text((EXAMPLES / "pilot.yaml").read_text().replace(before, after))
    with pytest.raises(ValueError, match=re.escape(message)) as error:
        read_pilot(path)
    assert str(path) in str(error.value) and "sesame" not in str(error.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "cut', "line 3: Unterminated string"),
        ('{"promt": "a"}', "line 3: unknown key 'promt'; did you mean 'prompt'?"),
        ('{"prompt": "a", "prompt": "b"}', "line 3: 'prompt' is given twice"),
        ('{"max_tokens": 3}', 'line 3: give either "prompt" or "messages"'),
        ('{"messages": [{"role": "usr", "content": "a"}]}', 'message 1 needs a "role"'),
        ('{"prompt": "a", "max_tokens": 3, "output_tokens": 4}', "give only one of"),
        ('{"prompt": "a", "id": 3}', "ignore_keys"),
    ],
)
def test_a_mistake_in_a_trace_is_named_by_its_line(tmp_path, line, message):
    (path := tmp_path / "trace.jsonl").write_text(f'{{"prompt": "fine"}}\n\n{line}\n')
    with pytest.raises(ValueError, match=re.escape(message)):
        read(path)


def test_a_trace_keeps_its_text_and_drops_only_the_keys_that_are_listed(tmp_path):
    text = " 007\u2028é "
    (path := tmp_path / "trace.jsonl").write_text(json.dumps({"prompt": text, "ID": 1}, ensure_ascii=False), "utf-8")
    assert read_trace(path, max_tokens=9, ignore_keys=["id"]) == [Request([{"role": "user", "content": text}], 9)]


def test_files_that_could_show_nothing_are_refused(tmp_path):
    with pytest.raises(ValueError, match="4 requests, too few to run 5 at once"):
        workload_of(workload={"kind": "trace", "path": "trace.jsonl"}, concurrency=[5])
    (tmp_path / "open.jsonl").write_text('{"prompt": "Why?"}')
    with pytest.raises(ValueError, match="min_agreement"):
        workload_of(tmp_path, quality={"path": "open.jsonl"})


def test_fixed_prompts_have_their_length_and_differ():
    requests = workload_of(workload={"kind": "fixed", "input_tokens": 1003, "output_tokens": 5}).requests(3)
    prompts = {one.messages[0]["content"] for one in requests}
    tokenizer = MODEL_FOLDER / "tokenizer.json"
    assert len(prompts) == 30
    assert {len(one.ids) for one in Tokenizer.from_file(str(tokenizer)).encode_batch(list(prompts))} == {1000}


def test_agents_share_instructions_grow_by_turns_and_burst():
    agents = {"shared_tokens": 80, "turns": 4, "turn_tokens": 16, "output_tokens": 8, "sub_agents": 3, "rounds": 1}
    chats = [one.messages for one in workload_of(workload={"kind": "agents", **agents}).requests(2)]
    assert list(map(len, chats)) == [2, 2, 4, 4, 6, 6, 6, 6, 6, 8, 8]
    assert all(chat[0] == chats[0][0] for chat in chats) and len({chat[-1]["content"] for chat in chats}) == 11
    assert all(chats[later][: len(chats[turn])] == chats[turn] for turn, later in [(0, 2), (2, 7), (7, 9), (8, 10)])
    assert all(sub_agent[:-1] == chats[7][:-1] for sub_agent in chats[4:7])


def test_a_generated_question_expects_what_its_prompt_states():
    questions = workload_of(quality={"generated_questions": 70}).questions
    assert len(questions) == 70
    assert [recall({"messages": one.messages}).split()[-1] for one in questions] == [
        f"{one.expected}." for one in questions
    ]
