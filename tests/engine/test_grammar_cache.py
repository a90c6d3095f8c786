import re

from vllm.sampling_params import StructuredOutputsParams

from tests.engines import greedy
from vllm_ironwood.plugin.internals import grammars


def test_requests_obey_their_regexes_while_the_engine_drops_its_compiled_grammars(drafting, monkeypatch):
    monkeypatch.setattr(grammars, "MAX_GRAMMARS", 2)
    patterns = [f"{number}[a-c]{{3}}" for number in range(6)]
    asked = [greedy(8, ignore_eos=False, structured_outputs=StructuredOutputsParams(regex=text)) for text in patterns]
    outputs = drafting.generate(*(([1], params) for params in asked))
    assert all(re.fullmatch(text, output.outputs[0].text) for text, output in zip(patterns, outputs, strict=True))
    assert len(drafting.core.structured_output_manager.backends["xgrammar"]._cached) <= 2
