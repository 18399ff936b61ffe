import os
import runpy
import sys

import pytest

from tests.mock_endpoint import API_KEY, MockEndpoint


@pytest.fixture
def example_runner(pytestconfig, monkeypatch, tmp_path):
    """A function that runs a script from examples/ in an empty directory, and returns its globals."""

    def run_example(name, iteration_count):
        path = pytestconfig.rootpath / "examples" / f"{name}.py"
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [str(path), str(iteration_count)])
        return runpy.run_path(str(path), run_name="__main__")

    return run_example


@pytest.fixture(scope="session")
def model_downloader():
    """A function that downloads a model unless it is cached, and skips the test if the download fails."""
    hub = pytest.importorskip("huggingface_hub")

    def download_model(name):
        try:
            if not isinstance(hub.try_to_load_from_cache(name, "model.safetensors"), str):
                hub.hf_hub_download(name, "model.safetensors")
        except Exception as error:
            pytest.skip(f"{name} cannot be downloaded: {error}")
        return name

    return download_model


@pytest.fixture
def endpoint(monkeypatch, tmp_path):
    """A mock server at OPENAI_BASE_URL, with an empty cache."""
    pytest.importorskip("openai")
    for name in [name for name in os.environ if name.startswith(("OPENAI_", "NDG_OPENAI_"))]:
        monkeypatch.delenv(name)
    with MockEndpoint() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()
