import shutil

import pytest

from tests.pages.browser import Browser


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    executable = next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
    )
    if executable is None:
        pytest.skip("No chromium, chromium-browser or google-chrome executable is on PATH.")
    browser_instance = Browser(executable, tmp_path_factory.mktemp("profile"))
    yield browser_instance
    browser_instance.close()


@pytest.fixture(scope="session")
def markup():
    """An utterance with HTML, JavaScript, Jinja, matplotlib and rich syntax, all of which must be escaped."""
    return "</script><img src=x onerror=\"document.title='run'\"> &amp; {{ 7 * 7 }} $\\nope{$ [bold]x[/bold]"
