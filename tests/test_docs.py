"""The code in the README and the manual runs, and their links lead somewhere."""

import doctest
import re
import runpy
import shlex
import subprocess
from functools import cache
from pathlib import Path

import pytest
from click.testing import CliRunner

from streammetrics.cli import app
from tests.servers import wait_until
from tests.serving import serving

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|pycon)\n(.*?)^```", re.MULTILINE | re.DOTALL)
LOOSELY = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
SOURCE_SUFFIXES = {".py", ".html", ".js", ".toml", ".yml", ".yaml"}
WITH_CODE = [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))]


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    names = {"__name__": "manual"}
    runner = doctest.DocTestRunner(optionflags=LOOSELY)
    for language, code in BLOCK.findall(page.read_text("utf-8")):
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
        else:
            session = doctest.DocTestParser().get_doctest(code, names, page.name, str(page), 0)
            assert not runner.run(session, clear_globs=False).failed
            names = session.globs


def run_command(command):
    words = shlex.split(command)
    assert words[0] == "streammetrics"
    result = CliRunner().invoke(app, words[1:])
    assert result.exit_code == (3 if "--fail-if" in words else 0), result.output
    return result.stdout


def count_events(monitor):
    return monitor.get("/api/health")["models"][0]["counted"]


def is_shown(shown, printed):
    return doctest.OutputChecker().check_output(shown, printed, LOOSELY)


def test_the_tutorial_leads_from_a_file_to_an_incident(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/tutorial.md").read_text("utf-8")
    exec(BLOCK.search(page)[2], {})
    *reports, (curl, incident) = re.findall(r"^```console\n\$ (.*?)\n(.*?)^```", page, re.M | re.S)
    assert len(reports) == 3
    for command, shown in reports:
        printed = run_command(command)
        assert is_shown(shown, printed), printed

    _, copy, serve, append = "".join(
        re.findall(r"^```sh\n(.*?)^```", page, re.M | re.S)
    ).splitlines()
    subprocess.run(copy, shell=True, check=True)
    with serving(tmp_path, *shlex.split(serve)[2:]) as monitor:
        path = curl.removeprefix("curl 127.0.0.1:8000")
        wait_until(lambda: count_events(monitor) == 60_000, 120)
        assert monitor.get(path)["incidents"] == []
        subprocess.run(append, shell=True, check=True)
        wait_until(lambda: count_events(monitor) == 80_000, 120)
        wait_until(lambda: monitor.get(path)["incidents"], 120)
        assert is_shown(incident, monitor.client.get(path).text)
        assert [found["kind"] for found in monitor.get(path)["incidents"]].count("model") == 1


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)


@cache
def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_dead(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return not target.exists() or bool(anchor and anchor not in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)[^)]*\)", prose(page))
    assert [link for link in links if is_dead(link, page)] == []


def test_pages_that_the_source_names_exist():
    folders = ("streammetrics", "examples", "benchmarks", "deploy")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*.*")]
    texts = [file.read_text("utf-8") for file in files if file.suffix in SOURCE_SUFFIXES]
    links = set(re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", "\n".join(texts)))
    assert links and [link for link in links if is_dead(link, ROOT / "README.md")] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name}" not in readme] == []


def test_the_reference_is_current():
    generator = runpy.run_path(str(ROOT / "docs/reference.py"))
    assert generator["PAGE"].read_text("utf-8") == "\n".join(generator["parts"]()), "make reference"
