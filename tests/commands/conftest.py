import pytest

from hbformer_components.cli import main


@pytest.fixture
def hbformer(capsys, caplog):
    """Runs the command in this process. Returns its exit status and everything that it said."""

    def run(*arguments):
        caplog.clear()
        status = main(list(map(str, arguments)))
        return status, caplog.text + "".join(capsys.readouterr())

    return run
