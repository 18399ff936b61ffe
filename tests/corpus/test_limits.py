import bz2
import gzip
import io
import lzma
import subprocess
import sys
import tarfile
import tempfile
import zipfile

import pytest

from ndg_rl.corpus import limits
from ndg_rl.errors import InputError

TEXT = b"Tea?\nNo.\n"
EXPECTED = [["a: Tea?", "b: No."]]


def make_zip(name, content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return buffer.getvalue()


def make_tar(names, link_target=None):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        if link_target:
            member = tarfile.TarInfo("link")
            member.type, member.linkname = tarfile.SYMTYPE, str(link_target)
            archive.addfile(member)
        for name in names:
            member = tarfile.TarInfo(name)
            member.size = len(TEXT)
            archive.addfile(member, io.BytesIO(TEXT))
    return buffer.getvalue()


ARCHIVES = {
    "c.txt.gz": gzip.compress(TEXT),
    "c.txt.bz2": bz2.compress(TEXT),
    "c.txt.xz": lzma.compress(TEXT),
    "c.tgz": gzip.compress(make_tar(["./in/c.txt"])),
    "c.ZIP": make_zip("in/c.zip", make_zip("c.txt.gz", gzip.compress(TEXT))),
}


@pytest.mark.parametrize("name", ARCHIVES)
def test_archive_is_read_when_intact_and_rejected_when_truncated(write_file, read_dialogues, name):
    assert read_dialogues(write_file(name, ARCHIVES[name])) == EXPECTED
    with pytest.raises(InputError, match=f"{name} cannot be extracted"):
        read_dialogues(write_file(name, ARCHIVES[name][:-9]))


def test_extraction_writes_only_to_temporary_directory(write_file, read_dialogues, tmp_path, monkeypatch):
    temporary_directory = tmp_path / "one" / "two"
    temporary_directory.mkdir(parents=True)
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    member_names = ["../../up.txt", str(tmp_path / "absolute.txt"), "link/through.txt"]
    paths = [
        write_file("c.tar", make_tar(member_names, link_target=tmp_path)),
        write_file("c.zip", make_zip(member_names[0], TEXT)),
    ]
    assert read_dialogues(paths) == EXPECTED * 4
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == set(paths)


def test_archive_over_file_count_limit_is_rejected(write_file, read_dialogues, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ARCHIVE_FILES", 2)
    with pytest.raises(InputError, match="limit of 2 files"):
        read_dialogues(write_file("c.tar", make_tar(["a.txt", "b.txt", "c.txt"])))


RESOURCE_LIMITED_SCRIPT = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29))
resource.setrlimit(resource.RLIMIT_CPU, (15, 15))
from ndg_rl.corpus import read_corpus
from ndg_rl.errors import InputError
for path in sys.argv[1:]:
    try:
        print(path, "was read:", len(list(read_corpus(path))))
    except InputError as error:
        print(error)
assert "torch" not in sys.modules
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the memory limit requires Linux")
def test_oversized_input_is_rejected_within_memory_and_cpu_limits(write_file):
    long_line, turn_count = b"word " * (limits.MAX_LINE_LENGTH // 4), limits.MAX_DIALOGUE_TURNS + 1
    nested_archive = TEXT
    for _ in range(limits.MAX_ARCHIVE_DEPTH + 2):
        nested_archive = make_zip("c.zip", nested_archive)
    cases = {
        "line.txt": (long_line, "characters"),
        "value.json": (b'[{"turns": ["' + long_line, "characters"),
        "deep.jsonl": (b"[" * 10**6, "nested too deeply"),
        "deep.json": (b'[{"turns": ' + b"[" * 10**6, "nested too deeply"),
        "turns.jsonl": (b"[" + b'"a",' * turn_count + b'"a"]', "turns"),
        "turns.csv": (b"chat,text\n" + b"1,a\n" * turn_count, "turns"),
        "bomb.txt.gz": (gzip.compress(b"a" * 2**20) * 500, "extracts to more than"),
        "nested.zip": (nested_archive, "depth limit"),
    }
    paths = [write_file(name, content) for name, (content, _) in cases.items()]
    result = subprocess.run(
        [sys.executable, "-c", RESOURCE_LIMITED_SCRIPT, *paths], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    for message, path, (_, expected_message) in zip(
        result.stdout.splitlines(), paths, cases.values(), strict=True
    ):
        assert message.startswith(str(path)) and expected_message in message.removeprefix(str(path))
