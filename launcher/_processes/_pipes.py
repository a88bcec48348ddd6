"""Cuts what a process prints into lines, or into the pieces that a terminal must get at once."""

import codecs
import os
import re
import select
from collections.abc import Iterator
from typing import IO

_PIECE = re.compile(r"\r?[^\r\n]*\r?\n|\r[^\r\n]*|[^\r\n]+")
_IDLE = 100  # Milliseconds after which an unfinished line is taken for a prompt.
_LONGEST = 1 << 20


def pieces(pipe: IO[bytes], shows_prompts: bool) -> Iterator[str]:
    """A piece has a carriage return only at its start, and a line break only at its end."""
    decoder, rest = codecs.getincrementaldecoder("utf-8")("backslashreplace"), ""
    ready = select.poll()
    ready.register(pipe, select.POLLIN)
    while True:
        is_due = rest and (shows_prompts or rest.startswith("\r"))
        if len(rest) > _LONGEST or (is_due and not ready.poll(_IDLE)):
            yield rest
            rest = ""
        data = os.read(pipe.fileno(), 1 << 16)
        found = _PIECE.findall(rest + decoder.decode(data, final=not data))
        rest = found.pop() if found and not found[-1].endswith("\n") else ""
        yield from found
        if not data:
            yield from [rest + "\n"] if rest else []
            return
