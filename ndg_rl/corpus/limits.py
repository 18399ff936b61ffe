"""Limits on input size. Each is far above what a real corpus requires."""

MAX_LINE_LENGTH = 2**24
LINE_TOO_LONG_MESSAGE = f"this line or value is over the limit of {MAX_LINE_LENGTH:,} characters."
MAX_DIALOGUE_TURNS = 100_000
TOO_MANY_TURNS_MESSAGE = f"this dialogue is over the limit of {MAX_DIALOGUE_TURNS:,} turns."
MAX_ARCHIVE_DEPTH = 3
MAX_ARCHIVE_FILES = 1_000_000
MAX_EXTRACTED_BYTES = 2**36
# Text compresses by a ratio of about 4. Above `RATIO_EXEMPT_BYTES`, exceeding this ratio indicates a decompression
# bomb.
MAX_COMPRESSION_RATIO = 200
RATIO_EXEMPT_BYTES = 2**27
