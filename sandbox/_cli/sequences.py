"""Which control sequences of untrusted output may reach a real terminal. No I/O.

Each list names what passes. Nothing in `STYLES` or `SCREEN` reads or sets the clipboard or the title, moves a window,
prints, transfers a file, or has the terminal answer with text that the sender chose.

The patterns are compiled only for a `Filter`, which output that goes to a file never needs.
"""

import codecs
import re

_MAX_SEQUENCE = 4096
_STRING_START = r"\x1b[\]PX^_]"
_SEQUENCE = (
    rf"\x1b\[[0-?]*[ -/]*[@-~]|{_STRING_START}[^\x07\x1b]*(?:\x07|\x1b\\)|\x1b[ -/]*[0-OQ-WYZ\\`-~]"
    rf"|(?P<unfinished>(?:\x1b\[[0-?]*[ -/]*|{_STRING_START}[^\x07\x1b]*\x1b?|\x1b[ -/]*)\Z)"
    r"|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"
)

_TEXT = r"[^\x00-\x1f\x7f-\x9f\udc80-\udcff]*"  # a terminal may end a string early at any of these


def _system_command(body: str) -> str:
    return rf"\x1b\](?:{body})(?:\x07|\x1b\\)"


_COLOUR = r"\x1b\[[0-9;:]*m"
# Other schemes start whichever program has registered them.
_LINK = _system_command(rf"8;(?:id=[\w.-]*)?;(?:(?:https?|file|mailto):{_TEXT})?")
_CURSOR_AND_MODES = r"\x1b\[[0-?]*[ -/]*[@-hj-su-~]"  # `i` prints, and `t` works the window
_SHORT_ESCAPE = r"\x1b[ -/]*[0-OQ-WYZ`-jl-~]"  # `k` starts a title in screen and tmux
_SIZE_QUERY = r"\x1b\[1[468]t"
_COLOUR_QUERY = _system_command(r"1[012](?:;\?)+|4(?:;[0-9]{1,3};\?)+")
_NOTIFICATION = _system_command(
    rf"9;(?![0-9]+(?:;|\x07|\x1b)){_TEXT}"  # with a number first it is one of ConEmu's commands, some of which run
    r"|9;4(?:;[0-9]*){1,2}"  # progress
    rf"|777;notify;{_TEXT}"
    rf"|99;(?:(?:i=[\w.-]*|[deu]=[012]|p=title|p=body|a=focus|o=\w+):?)*;{_TEXT}"  # kitty's, with nothing sent back
)

# For the output of a command that has no terminal of its own.
STYLES = f"{_COLOUR}|{_LINK}"
# The same through a program such as `tr`, for which a control character may separate fields. ENQ asks for an answer.
STYLES_AND_SEPARATORS = rf"{STYLES}|[\x00-\x04\x06-\x0c\x10-\x1a\x1c-\x1f\x7f]"
# What full-screen programs need.
SCREEN = "|".join((_CURSOR_AND_MODES, _SHORT_ESCAPE, _SIZE_QUERY, _COLOUR_QUERY, _LINK, _NOTIFICATION, r"[\x07-\x0f]"))
# For text that another program is to work on, and should get as nearly whole as can be.
ALL_BUT_STRINGS = rf"(?s){_LINK}|(?!{_STRING_START}).+"


class Filter:
    """Removes all sequences but the allowed ones from a stream, whatever pieces that arrives in."""

    def __init__(self, allowed: str, *, keeps_invalid_bytes: bool = False) -> None:
        self._sequence = re.compile(_SEQUENCE)
        self._allowed = re.compile(allowed)
        self._errors = "surrogateescape" if keeps_invalid_bytes else "replace"
        self._decoder = codecs.getincrementaldecoder("utf-8")(self._errors)
        self._unfinished = ""
        self.has_passed = self.has_removed = False  # any sequence

    def feed(self, data: bytes) -> bytes:
        text, self._unfinished = self._unfinished + self._decoder.decode(data), ""
        return self._sequence.sub(self._judge, text).encode(errors=self._errors)

    def take_held(self) -> bytes:
        """The start of a sequence or of a character, as it came."""
        held = self._unfinished.encode(errors=self._errors) + self._decoder.getstate()[0]
        self._unfinished = ""
        self._decoder.reset()
        return held

    def _judge(self, found: re.Match[str]) -> str:
        if found["unfinished"] and len(found[0]) < _MAX_SEQUENCE:
            self._unfinished = found[0]
        elif self._allowed.fullmatch(found[0]):
            self.has_passed = True
            return found[0]
        else:
            self.has_removed = True
        return ""
