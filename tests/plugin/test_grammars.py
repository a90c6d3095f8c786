from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer
from vllm.config import StructuredOutputsConfig
from vllm.v1.structured_output.backend_types import StructuredOutputOptions

from vllm_ironwood.demo import MODEL_FOLDER
from vllm_ironwood.plugin.internals import grammars

GRAMMARS = {
    StructuredOutputOptions.REGEX: "{}[a-z]+",
    StructuredOutputOptions.JSON: '{{"const": {}}}',
    StructuredOutputOptions.GRAMMAR: 'root ::= "{}" [a-z]+',
    StructuredOutputOptions.STRUCTURAL_TAG: (
        '{{"type": "structural_tag", "format": {{"type": "const_string", "value": "{}"}}}}'
    ),
}


@pytest.fixture
def backend():
    tokenizer = AutoTokenizer.from_pretrained(MODEL_FOLDER)
    config = SimpleNamespace(
        structured_outputs_config=StructuredOutputsConfig(), model_config=None, speculative_config=None
    )
    return grammars.BoundedXgrammar(config, tokenizer, len(tokenizer))


def cached_bytes(backend):
    return backend.compiler.get_cache_size_bytes() + backend.full_vocab_compiler.get_cache_size_bytes()


@pytest.mark.parametrize("kind", GRAMMARS, ids=lambda kind: kind.name)
@pytest.mark.parametrize("limit", ["MAX_GRAMMARS", "MAX_CHARACTERS"])
def test_the_cache_stops_growing_and_an_old_grammar_still_works(backend, monkeypatch, kind, limit):
    texts = [GRAMMARS[kind].format(number) for number in range(100, 130)]
    monkeypatch.setattr(grammars, limit, 5 if limit == "MAX_GRAMMARS" else 5 * len(texts[0]))
    compiled = []
    sizes = []
    for text in texts:
        compiled.append(backend.compile_grammar(kind, text))
        sizes.append(cached_bytes(backend))
    assert sizes[0] < sizes[4] and max(sizes) < 1.5 * sizes[4]
    assert compiled[0].accept_tokens("first", backend.tokenizer.encode("100"))
    assert not compiled[-1].accept_tokens("last", backend.tokenizer.encode("100"))


def test_a_grammar_that_comes_again_costs_no_room(backend, monkeypatch):
    monkeypatch.setattr(grammars, "MAX_GRAMMARS", 2)
    compilers = []
    for pattern in "ababab":
        backend.compile_grammar(StructuredOutputOptions.REGEX, pattern)
        compilers.append(backend.compiler)
    assert compilers[0] is compilers[-1]


def test_new_compilers_keep_special_tokens_out_of_a_regex_and_allow_them_in_a_tag(backend, monkeypatch):
    monkeypatch.setattr(grammars, "MAX_GRAMMARS", 1)
    special = backend.tokenizer.encode("<|im_start|>")
    tag = GRAMMARS[StructuredOutputOptions.STRUCTURAL_TAG].format("<|im_start|>")
    for _ in range(2):
        assert not backend.compile_grammar(StructuredOutputOptions.REGEX, ".*").validate_tokens(special)
        assert backend.compile_grammar(StructuredOutputOptions.STRUCTURAL_TAG, tag).validate_tokens(special)
