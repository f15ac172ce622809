"""The documentation runs, and is consistent with the code.

Each page's code blocks run in order, in an empty directory:

| block | action |
|---|---|
| `python` | It is executed. The blocks of a page share one namespace. |
| `sh` | Each `widthwise` line is run. Other lines must be known commands, on existing files. |
| any, with `title="FILE"` | It is written to that file, for later blocks to read. |
| `text` | Nothing: it is printed output or a formula. |

`<!-- test with: OPTIONS -->` on the line above a shell block appends options to its commands.

The strict site build in `.ci/run` also checks the anchors of links, and parses the docstrings.
"""

import inspect
import re
import shlex
import tomllib
from importlib import import_module
from pathlib import Path

import pytest

import widthwise as ww
from tests.cli.helpers import run_command
from tests.helpers import PUBLIC_MODULES

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
# Optimised code repays its longer compilation only in the loops of MCMC.
MCMC_PAGES = ("README", "command-line", "guide", "sampling")
BLOCK = re.compile(
    r"^(?:<!-- test with: ([^\n]*) -->\n)?```(\w*)([^\n]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL
)
# These commands would download packages, start a server, or run this test again.
SKIPPED_COMMAND = re.compile(
    r"(uv sync|pip install|pytest|ruff|mypy|zensical|\.ci/run|python (benchmarks|examples)/)"
)
REPOSITORY_PATH = re.compile(r"(benchmarks|examples|src|tests|\.ci)/")


def get_page_name(page):
    return page.relative_to(ROOT).as_posix()


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


def run_shell_block(code, extra_options):
    for line in code.replace("\\\n", " ").replace("&&", "\n").splitlines():
        words = shlex.split(re.sub(r"^uv run (--extra \w+ )?", "", line.strip()), comments=True)
        if words[:1] == ["widthwise"]:
            result = run_command(*words[1:], *extra_options.split())
            assert result.status == 0 and result.out, f"{line}\n{result.err}"
        elif words:
            assert SKIPPED_COMMAND.match(" ".join(words)), f"Unknown command: {line}"
            for path in filter(REPOSITORY_PATH.match, words):
                assert (ROOT / path).exists(), line


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=pytest.mark.optimised(page.stem in MCMC_PAGES)) for page in PAGES],
    ids=get_page_name,
)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = read_page(page), {"__name__": "__main__"}
    blocks = list(BLOCK.finditer(text))
    fence_count = len(re.findall(r"^\s*```", text, re.MULTILINE))
    assert fence_count == 2 * len(blocks), "A code block is indented or not closed."
    for block in blocks:
        extra_options, language, attributes, code = block.groups("")
        if title := re.search(r'title="(.+)"', attributes):
            Path(title[1]).write_text(code, encoding="utf-8")
        elif language == "python":
            # The padding makes a traceback show the page's line numbers.
            padding = "\n" * text.count("\n", 0, block.start(4))
            exec(compile(padding + code, str(page), "exec"), namespace)
        elif language == "sh":
            run_shell_block(code, extra_options)
        else:
            assert language == "text", f"This block needs a known language:\n{code}"


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_relative_links_point_to_existing_files(page):
    links = re.findall(r"\]\((?!https?:)([^)#\s]+)", BLOCK.sub("", read_page(page)))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_cited_tests_exist():
    source = "".join(map(read_page, ROOT.glob("tests/**/*.py")))
    cited = re.findall(r"`(test_\w+)`", "".join(map(read_page, PAGES)))
    cited = [name for name in cited if name.count("_") > 1]
    assert cited
    assert [name for name in cited if f"def {name}(" not in source] == []


def test_cited_source_files_exist():
    cited = re.findall(r"`((?:\w+/)+\w+\.pyi?)`", "".join(map(read_page, PAGES)))
    assert cited
    directories = (ROOT, ROOT / "src/widthwise")
    assert [path for path in cited if not any((d / path).exists() for d in directories)] == []


def test_every_page_is_in_the_site_navigation():
    navigation = repr(tomllib.loads(read_page("zensical.toml"))["project"]["nav"])
    assert set(re.findall(r"[\w/-]+\.md", navigation)) == set(map(get_page_name, PAGES))


def test_the_api_reference_lists_every_public_name_once():
    expected = [f"widthwise.{name}" for name in ww.__all__]
    for module in PUBLIC_MODULES:
        expected += [
            f"{module}.{name}"
            for name, value in inspect.getmembers(import_module(module), callable)
            if not name.startswith("_") and getattr(value, "__module__", None) == module
        ]
    reference = "".join(map(read_page, ROOT.glob("docs/api/*.md")))
    assert sorted(re.findall(r"^::: (\S+)", reference, re.MULTILINE)) == sorted(expected)


def test_the_command_line_page_groups_every_option_as_the_help_does():
    page = read_page("docs/command-line.md")
    sections = dict(re.findall(r"^### ([^\n]+)\n(.*?)(?=^##)", page, re.MULTILINE | re.DOTALL))
    command_list = run_command("--help").out.split("Commands:")[1]
    commands = re.findall(r"^  (\S+)", command_list, re.MULTILINE)
    assert commands and set(commands) <= sections.keys()

    options = set()
    for command in commands:
        help_text = run_command(command, "--help").out
        for topic, body in re.findall(r"^([\w ]+):\n((?:  .*\n)+)", help_text, re.MULTILINE):
            for declaration in re.findall(r"^  (-.*?)(?:  |$)", body, re.MULTILINE):
                options |= {(topic, name) for name in re.findall(r"--[\w-]+", declaration)}
    documented = {
        (topic, name)
        for topic, body in sections.items()
        for first_cell in re.findall(r"^\| (`--[^|]*)", body, re.MULTILINE)
        for name in re.findall(r"--[\w-]+", first_cell)
    }
    assert documented == options
