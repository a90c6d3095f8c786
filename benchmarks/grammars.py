"""The memory that a process gains from distinct grammars, by structured-output backend, on the demo's vocabulary.

    python -m benchmarks.grammars

Each case runs in a process of its own, and validates every grammar as the API server does before it compiles it.
"""

import argparse
import itertools
import json
import multiprocessing
from types import SimpleNamespace

import psutil
from transformers import AutoTokenizer
from vllm import SamplingParams
from vllm.config import StructuredOutputsConfig
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.structured_output.backend_guidance import GuidanceBackend, validate_guidance_grammar
from vllm.v1.structured_output.backend_outlines import OutlinesBackend, validate_structured_output_request_outlines
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend, validate_xgrammar_grammar
from vllm.v1.structured_output.request import get_structured_output_key

from vllm_ironwood.demo import MODEL_FOLDER
from vllm_ironwood.plugin.internals.grammars import BoundedXgrammar

BACKENDS = {
    "xgrammar, stock": (XgrammarBackend, validate_xgrammar_grammar),
    "xgrammar, ours": (BoundedXgrammar, validate_xgrammar_grammar),
    "guidance": (GuidanceBackend, validate_guidance_grammar),
    "outlines": (OutlinesBackend, validate_structured_output_request_outlines),
}
KINDS = {
    "regex": lambda n: {"regex": f"id{n}-[a-z]{{2,5}}(x{n}|y)+"},
    "schema": lambda n: {"json": json.dumps({"type": "object", "properties": {f"key{n}": {"type": "integer"}}})},
    "50 kB schema": lambda n: {"json": json.dumps({"type": "integer", "description": f"{n:x<50000}"})},
    "EBNF": lambda n: {"grammar": f'root ::= "a{n}" digits\ndigits ::= [0-9]+ "z{n}"'},
}
READINGS = 4


def growth_bytes(backend_name: str, kind: str, grammars: int) -> list[int]:
    """Since the first grammar, at evenly spaced counts."""
    backend_class, validate = BACKENDS[backend_name]
    tokenizer = AutoTokenizer.from_pretrained(MODEL_FOLDER)
    settings = StructuredOutputsConfig()
    config = SimpleNamespace(structured_outputs_config=settings, model_config=None, speculative_config=None)
    backend = backend_class(config, tokenizer, len(tokenizer))
    resident = []
    for number in range(grammars + 1):
        params = SamplingParams(structured_outputs=StructuredOutputsParams(**KINDS[kind](number)))
        validate(params)
        backend.compile_grammar(*get_structured_output_key(params.structured_outputs))
        if number % (grammars // READINGS) == 0:
            resident.append(psutil.Process().memory_info().rss)
    return [reading - resident[0] for reading in resident[1:]]


def print_row(backend_name: str, kind: str, grammars: int) -> None:
    readings = "".join(f"{size / 1e6:8.1f}" for size in growth_bytes(backend_name, kind, grammars))
    print(f"{backend_name:16} {kind:13}{readings}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--grammars", type=int, default=4000)
    grammars = parser.parse_args().grammars
    print(f"MB gained after each {grammars // READINGS} grammars", flush=True)
    for backend_name, kind in itertools.product(BACKENDS, KINDS):
        if (backend_name, kind) != ("outlines", "EBNF"):  # it takes none
            process = multiprocessing.get_context("fork").Process(target=print_row, args=(backend_name, kind, grammars))
            process.start()
            process.join()


if __name__ == "__main__":
    main()
