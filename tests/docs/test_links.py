"""What the docs link to, and the files and modules that they name, exist."""

import re

import pytest

from tests.docs.pages import CODE_BLOCK, REPOSITORY, code_spans

FOLDERS = ("benchmarks", "deploy", "docs", "examples", "patches", "tests", "training", "vllm_ironwood", ".ci")
FILES = [path for folder in FOLDERS for path in (REPOSITORY / folder).rglob("*")] + list(REPOSITORY.iterdir())
PATHS = [f"/{path.relative_to(REPOSITORY)}{'/' * path.is_dir()}" for path in FILES]
PAGES = sorted(str(path.relative_to(REPOSITORY)) for path in FILES if path.suffix == ".md")
# The changelog names files that have gone, and the patches name vLLM's.
PAGES_OF_THE_PRESENT_TREE = [page for page in PAGES if page == "README.md" or page.startswith("docs/")]

FROM_THE_ROOT = re.compile(rf"(?<![\w./-])(?:{'|'.join(map(re.escape, FOLDERS))})/[\w./-]*[\w/]")
RUN_AS_A_MODULE = re.compile(r"python -m ((?:benchmarks|training)[\w.]*\w)")
MODULE_OR_FOLDER = re.compile(r"[\w/]+(\.py|/)")
NOT_IN_THE_REPOSITORY = {"ironwood/", "build/pretrained/", "python/sgl_jax/srt/"}  # outputs, and SGLang-JAX's source
SGLANG_FILES = re.compile(r"^\| `[\w/]+\.py` \| `[0-9a-f]{7}` \|$", re.MULTILINE)  # cited with their hashes


def prose(path):
    return CODE_BLOCK.sub("", path.read_text())


def anchors(path):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


def can_be_run(module):
    path = module.replace(".", "/")
    return f"/{path}.py" in PATHS or f"/{path}/__main__.py" in PATHS


@pytest.mark.parametrize("page", PAGES)
def test_every_relative_link_reaches_a_file_and_its_heading(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(REPOSITORY / page))
    assert [link for link in links if not resolves(link, REPOSITORY / page)] == []


@pytest.mark.parametrize("page", PAGES_OF_THE_PRESENT_TREE)
def test_every_named_path_exists(page):
    text = (REPOSITORY / page).read_text()
    missing = [path for path in FROM_THE_ROOT.findall(text) if not (REPOSITORY / path).exists()]
    missing += [module for module in RUN_AS_A_MODULE.findall(text) if not can_be_run(module)]

    # These may start from any folder.
    spans = code_spans(SGLANG_FILES.sub("", prose(REPOSITORY / page)))
    names = set(filter(MODULE_OR_FOLDER.fullmatch, spans)) - NOT_IN_THE_REPOSITORY
    missing += [name for name in names if not any(path.endswith(f"/{name}") for path in PATHS)]
    assert missing == []


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\((docs/[^)#]+)", prose(REPOSITORY / "README.md")))
    assert linked == {page for page in PAGES if page.startswith("docs/")}
