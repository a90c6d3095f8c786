import os
from random import Random

import jax
from vllm import LLM, SamplingParams

from vllm_ironwood.demo import MODEL_FOLDER, chats


def test_llm_gets_right_answers_from_the_demo_model_on_two_ranks(monkeypatch):
    monkeypatch.delenv("VLLM_WORKER_MULTIPROC_METHOD", raising=False)
    jax.devices()
    llm = LLM(str(MODEL_FOLDER), data_parallel_size=2, max_num_seqs=2, max_num_batched_tokens=16)
    assert llm.llm_engine.engine_core.engine_core.scheduler.coordinator._hold, "vLLM's default must not turn it off"
    questions = [chats.recall(Random(0), depth_tokens=100), chats.copying(Random(0), tokens=9)]
    outputs = llm.chat([question.messages for question in questions], SamplingParams(temperature=0))
    assert [output.outputs[0].text for output in outputs] == [question.answer for question in questions]
    assert os.environ["VLLM_WORKER_MULTIPROC_METHOD"] == "spawn", "an engine forked from here would deadlock"
