"""One 397B attention layer over TurboQuant pages. tokamax has no such format."""

from dataclasses import replace

from benchmarks.cases.attention import LAYOUT, decode_case, prefill_case
from benchmarks.schedule import Case
from vllm_ironwood.specs.codecs import CODECS

LAYOUTS = {name.removeprefix("turboquant_").removesuffix("_nc"): replace(LAYOUT, dtype=name) for name in CODECS}


def cases() -> list[Case]:
    decodes = [
        decode_case(f"attention_decode_{name}", "64 x 8,192", [8191] * 64, layout=layout)
        for name, layout in LAYOUTS.items()
    ]
    return [
        *decodes,
        decode_case("attention_decode_4bit_100k", "8 x 100,000", [99_999] * 8, layout=LAYOUTS["4bit"]),
        decode_case(
            "attention_decode_4bit_drafts", "32 x 8,192, 3 drafts", [8188] * 32, tokens=4, layout=LAYOUTS["4bit"]
        ),
        prefill_case("attention_prefill_4bit", "1,024 queries at 8k", [1024], [7168], layout=LAYOUTS["4bit"]),
    ]
