from pathlib import Path

from benchmarks import precisions


def test_the_docs_give_the_costs_that_the_command_prints():
    page = (Path(__file__).parents[2] / "docs/performance.md").read_text()
    for row in (precisions.HEADINGS, *precisions.rows()):
        assert f"| {' | '.join(row)} |" in page
