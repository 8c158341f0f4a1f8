"""The part of a repository's configuration that a sandbox may see. No I/O."""

import re

from . import config
from .config import Setting

# Sections such as `http` and `credential`, and those of other programs, are where tokens are kept.
_SECTION_NAMES = (
    "add advice alias am apply author blame branch checkout clean color column commit committer core diff difftool "
    "extensions feature fetch filter format gc gitflow grep hook hooks i18n include includeif index init interactive "
    "lfs log mailmap maintenance merge mergetool notes pack pretty protocol pull push rebase receive remote remotes "
    "rerere revert sparse stash status submodule tag trailer transfer url user worktree"
)
_SECTIONS = frozenset(_SECTION_NAMES.split())
# Over HTTP a token is often given as the user's name. Over ssh that name is needed, and only a password goes.
_CREDENTIAL = re.compile(r"(?i)(?<=://)[^\s/]*:[^\s/]*@|(?:(?<=http://)|(?<=https://))(?:[^\s/]*@|[^\s/:]*:\D\S*@)")
_QUERY = re.compile(r"(?i)(https?://[^\s?]*)\?\S*")


def _without_credentials(text: str) -> str:
    return _QUERY.sub(r"\1", _CREDENTIAL.sub("", text))


def shareable_settings(settings: list[Setting]) -> list[Setting]:
    """The settings of the listed sections, with credentials taken out of their URLs."""
    found = []
    for setting in settings:
        if setting.section not in _SECTIONS:
            continue
        if setting.subsection:  # It can be a URL too, as in `url.<base>.insteadOf`.
            setting = setting._replace(subsection=_without_credentials(setting.subsection))
        if setting.value:
            setting = setting._replace(value=_without_credentials(setting.value))
        found.append(setting)
    return found


def shareable_text(content: bytes) -> bytes:
    """The same for a whole file. If nothing must be taken out, it keeps its comments and layout."""
    settings = config.parse_leniently(content)
    shareable = shareable_settings(settings)
    return content if shareable == settings else config.render(shareable)
