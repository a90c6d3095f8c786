"""Bounds the memory that compiled grammars take in the engine.

Of vLLM's backends, guidance caches nothing and outlines keeps 128 entries. xgrammar has two caches of 512 MB, but
counts neither an entry's text nor its overhead, so they take several times that, and far more with long schemas.
"""

import threading
from typing import Any

from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar, StructuredOutputOptions
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend

from vllm_ironwood.plugin.internals.checks import require, require_source

require(StructuredOutputManager, "backends")
require(XgrammarBackend, "__post_init__", "_create_compiler")
require_source("v1/structured_output/backend_xgrammar.py", "self.compiler =", "self.full_vocab_compiler =")

MAX_GRAMMARS = 512
MAX_CHARACTERS = 8 << 20  # of all their texts


def bound_grammar_cache(manager: StructuredOutputManager) -> None:
    """The manager makes a backend only if it has none by that name."""
    config = manager.vllm_config
    if not config.model_config.skip_tokenizer_init:
        manager.backends["xgrammar"] = BoundedXgrammar(config, manager.tokenizer, config.model_config.get_vocab_size())


class BoundedXgrammar(XgrammarBackend):
    """Starts on new compilers when the old ones have seen enough. Emptying those would wait for every compilation."""

    def __post_init__(self) -> None:
        """vLLM's own reads the whole vocabulary, which can wait for the first grammar."""
        self._lock = threading.Lock()
        self._vocabularies: list[Any] = []  # without the special tokens, then with them if that differs
        self._cached: set[tuple[StructuredOutputOptions, str]] = set()

    def compile_grammar(
        self, request_type: StructuredOutputOptions, grammar_spec: str, stop_token_ids: set[int] | None = None
    ) -> StructuredOutputGrammar:
        with self._lock:
            if not self._cached:
                super().__post_init__()
            elif (request_type, grammar_spec) not in self._cached and not self._has_room_for(grammar_spec):
                self._renew_compilers()
            self._cached.add((request_type, grammar_spec))
        return super().compile_grammar(request_type, grammar_spec, stop_token_ids)

    def destroy(self) -> None:
        if self._cached:
            super().destroy()

    def _has_room_for(self, grammar_spec: str) -> bool:
        characters = len(grammar_spec) + sum(len(text) for _, text in self._cached)
        return len(self._cached) < MAX_GRAMMARS and characters <= MAX_CHARACTERS

    def _create_compiler(self, tokenizer_info: Any) -> Any:
        self._vocabularies.append(tokenizer_info)
        return XgrammarBackend._create_compiler(tokenizer_info)

    def _renew_compilers(self) -> None:
        """A request that is under way holds its own grammar."""
        compilers = [XgrammarBackend._create_compiler(vocabulary) for vocabulary in self._vocabularies]
        self.compiler = compilers[0]
        self.full_vocab_compiler = compilers[-1]
        self._cached.clear()
