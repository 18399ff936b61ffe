import pytest

from ndg_rl.corpus import PrepareSettings, Summary, read_corpus


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes text or bytes to a file under `tmp_path` and returns its path."""

    def write_file(name, content, encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode(encoding) if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def summary():
    return Summary()


@pytest.fixture
def read_dialogues(summary):
    """Return a function that reads a corpus as lists of "speaker: text" strings, updating `summary`."""

    def read_dialogues(path, **settings):
        dialogues = read_corpus(path, PrepareSettings(**settings), summary)
        return [[f"{speaker}: {text}" for speaker, text in dialogue] for dialogue in dialogues]

    return read_dialogues
