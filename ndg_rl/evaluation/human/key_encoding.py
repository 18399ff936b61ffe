"""Encoding of the key that unblinds a page or sheet. The text is compressed and base64-encoded, not encrypted."""

import base64
import json
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ndg_rl.errors import InputError
from ndg_rl.settings import parse_settings

_MAX_KEY_BYTES = 2**24


def encode_key(key: Any) -> str:
    return base64.b64encode(zlib.compress(json.dumps(asdict(key)).encode())).decode()


def decode_key[T](key_type: type[T], text: str, source: Path) -> T:
    try:
        fields = json.loads(zlib.decompressobj().decompress(base64.b64decode(text), _MAX_KEY_BYTES))
    except (ValueError, zlib.error, RecursionError) as error:
        raise InputError(
            f"{source} is corrupt: its key cannot be read as base64-encoded, compressed JSON."
        ) from error
    return parse_settings(key_type, fields, source)
