"""What each precision and each page format costs real weights on real text, through the engine.

    python -m benchmarks.pretrained                 # every variant; rewrites benchmarks/results/pretrained.json
    python -m benchmarks.pretrained fast --again    # one of them, after a change to the engine

A variant that has already run is scored from its recording, so an interrupted run resumes.
"""

import argparse
import json
import platform
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate
from transformers import AutoTokenizer, LlamaForCausalLM

from benchmarks.pretrained.convert import ORIGINAL, load_original, write_pretrained
from benchmarks.pretrained.cuda import record_emulation
from benchmarks.pretrained.engine import record_in_new_process
from benchmarks.pretrained.metrics import Scores, score, summarise
from benchmarks.pretrained.recordings import Recording, check_against_original
from benchmarks.pretrained.text import PROSE, Document, make_documents
from benchmarks.pretrained.variants import BASELINE, CUDA, FLOAT32_OF, VARIANTS

FOLDER = Path("build/pretrained")
RESULTS = Path(__file__).parents[1] / "results" / "pretrained.json"

type Row = dict[str, Any]


def find_recording(name: str, documents: Sequence[Document], *, again: bool) -> Recording:
    variant = VARIANTS[name]
    checkpoint = FOLDER / variant.weights
    path = FOLDER / f"{name}.npz"
    if path.exists() and not again:
        print(f"{name}: using {path}; --again would run it anew.", file=sys.stderr)
        return Recording(path, documents)
    print(f"{name}: running.", file=sys.stderr)
    write_pretrained(checkpoint, fp8=variant.weights == "fp8")  # anew, since the converter may have changed
    if name == CUDA:
        record_emulation(path, checkpoint, documents)
    else:
        record_in_new_process(path, checkpoint, documents, variant.flags)
    return Recording(path, documents)


def measure(recordings: dict[str, Recording], documents: Sequence[Document], original: LlamaForCausalLM) -> list[Row]:
    """`recordings` must include the float32 variants that the others are compared with."""
    head = original.lm_head.weight
    scores: dict[str, list[Scores]] = {name: [] for name in recordings}
    same_weights: dict[str, list[Scores]] = {name: [] for name in recordings}
    for index, document in enumerate(documents):
        print(f"Scoring document {index + 1} of {len(documents)}.", file=sys.stderr)
        exact = {name: recordings[name].logprobs(index, head) for name in FLOAT32_OF.values() if name in recordings}
        for name, recording in recordings.items():
            logprobs = exact[name] if name in exact else recording.logprobs(index, head)
            own = FLOAT32_OF[VARIANTS[name].weights]
            by_baseline = {each: score(document, logprobs, baseline=exact[each]) for each in {BASELINE, own}}
            scores[name].append(by_baseline[BASELINE])
            same_weights[name].append(by_baseline[own])
    tokens = sum(int((document.roles == PROSE).sum()) for document in documents)
    rows = []
    for name in recordings:
        added = {f"same_weights_{key}": summarise(same_weights[name])[key] for key in ("kl", "kl_margin")}
        figures = {key: float(f"{value:.5g}") for key, value in (summarise(scores[name]) | added).items()}
        rows.append({"case": name, "python": platform.python_version(), "tokens": tokens, **figures})
    return rows


def save(rows: Iterable[Row], path: Path) -> None:
    """The rows of other variants stay."""
    earlier = json.loads(path.read_text()) if path.exists() else []
    by_name = {row["case"]: row for row in (*earlier, *rows)}
    path.write_text(json.dumps([by_name[name] for name in VARIANTS if name in by_name], indent=1) + "\n")


def table(rows: Iterable[Row]) -> str:
    columns = {
        "variant": "{case}",
        "perplexity": "{perplexity:.2f}",
        "change": "{perplexity_change:+.1%} ± {perplexity_change_margin:.1%}",
        "KL": "{kl:.4f} ± {kl_margin:.4f}",
        "KL, same weights": "{same_weights_kl:.4f} ± {same_weights_kl_margin:.4f}",
        "same top token": "{same_top_token:.1%} ± {same_top_token_margin:.1%}",
        "recall": "{recall:.0%} ± {recall_margin:.0%}",
    }
    cells = [[cell.format_map(row) for cell in columns.values()] for row in rows]
    return tabulate(cells, list(columns), disable_numparse=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.pretrained",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("variants", nargs="*", metavar="VARIANT", help=f"of {', '.join(VARIANTS)} (default: all)")
    parser.add_argument("--again", action="store_true", help="run these variants even if they have recordings")
    args = parser.parse_args()
    chosen = args.variants or list(VARIANTS)
    if unknown := [name for name in chosen if name not in VARIANTS]:
        parser.error(f"There is no variant {unknown[0]!r}; choose from {', '.join(VARIANTS)}.")

    needed = {BASELINE, *chosen, *(FLOAT32_OF[VARIANTS[name].weights] for name in chosen)}
    documents = make_documents(AutoTokenizer.from_pretrained(ORIGINAL))
    recordings = {
        name: find_recording(name, documents, again=args.again and name in chosen)
        for name in VARIANTS
        if name in needed
    }
    original = load_original()
    error = check_against_original(recordings[BASELINE], original)
    rows = measure(recordings, documents, original)
    rows = [row | {"error_from_original": float(f"{error:.2g}")} if row["case"] == BASELINE else row for row in rows]
    save(rows, RESULTS)
    print(table(rows))
    print(f"In float32 no token's logprob is more than {error:.2g} from that of {ORIGINAL} in transformers.")


if __name__ == "__main__":
    main()
