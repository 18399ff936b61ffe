"""Tests that the installer of `make test` gives uv the indexes that pip is configured with."""

import runpy
from pathlib import Path

INSTALLER = runpy.run_path(str(Path(__file__).parents[1] / ".ci" / "install.py"))
CONFIG_LIST = r""":env:.index-url='file:///from/environment?a=b'
download.no-index='true'
global.cert='/certificates/root ca.pem'
global.extra-index-url='\nfile:///first\nfile:///second'
global.find-links='/global'
global.index-url='file:///from/file'
install.find-links='/wheels /more'
"""


def test_pip_settings_are_translated_with_pip_precedence():
    flags, variables = INSTALLER["translate_pip_settings"](INSTALLER["parse_pip_settings"](CONFIG_LIST))
    assert flags[2:] == ["--find-links=/wheels", "--find-links=/more", "--cert=/certificates/root ca.pem"]
    assert variables["UV_INDEX_URL"] == "file:///from/environment?a=b"
    assert variables["UV_EXTRA_INDEX_URL"] == "file:///first file:///second"
    assert "--no-index" in INSTALLER["translate_pip_settings"]({"no-index": "True"})[0]
