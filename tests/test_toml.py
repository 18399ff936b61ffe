import pytest

from ndg_rl.errors import InputError
from ndg_rl.settings import read_toml


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("text", ["é", "好", "€5", "★☆★", "Reply with 🙂", "±1 × 2 → 3", "a\u200bb"])
def test_read_toml_preserves_utf_8_text(tmp_path, text, encoding):
    (path := tmp_path / "recipe.toml").write_text(f'system = "{text}"\n', encoding=encoding)
    assert read_toml(path) == {"system": text}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_read_toml_rejects_other_encodings(tmp_path, encoding):
    (path := tmp_path / "recipe.toml").write_text('system = "café"\n', encoding=encoding)
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read_toml(path)
