import json
from types import SimpleNamespace

import pytest

from streammetrics.cli import main


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Run the command line in this process, in a scratch folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=stop.value.code, out=out, err=err)

    return run


@pytest.fixture
def figures(run):
    """The JSON report of a command that must succeed."""

    def figures(*arguments):
        result = run(*arguments, "--format", "json")
        assert (result.code, result.err) == (0, "")
        return json.loads(result.out)

    return figures
