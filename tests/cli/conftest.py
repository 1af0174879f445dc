import pytest
from click.testing import CliRunner

from trainhooks.cli._app import app


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs the command in an empty folder. An exception that would be a traceback fails the test."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, color=True)
        assert result.exit_code == status, result.output
        assert "Traceback" not in result.output
        return result

    return run
