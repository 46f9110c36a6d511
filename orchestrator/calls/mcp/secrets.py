"""Which parts of a server's headers, variables, arguments and URL are secrets.

A mask alters a result, so a value counts only if its name says that it is a secret, or if it looks
like one. A value is also searched for secrets inside it: a URL's password, `token=...`, or JSON.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from urllib.parse import unquote, unquote_plus

_SHORTEST = 4
_MOST_PARTS = 64  # of one value
_DEEPEST = 3

# Names, as lower-case words with blanks between them.
_SECRET_NAME = re.compile(
    r"(token|secret|passw(or)?d|passphrase|(?<!by)(?<!com)pass|pwd?|\bpat|cred(ential)?"
    r"|authorization|cookie|\b(api|access|secret|private|auth|app)?key|\bauth|\bsig(nature)?)"
    r"s?( (\d+|value|base64|b64|prod|dev|test))?$"
)
# With one of these anywhere in it, a name is a secret's unless its end says what else it is.
_SECRET_WORD = re.compile(
    r"(token|secret|passw(or)?d|passphrase|pwd|credential|authorization)s?\b"
    r"|\b(pw|pat|creds?|(db|pg)?pass|(api|access|private|auth|app) ?keys?)\b"
)
_ABOUT_A_SECRET = re.compile(
    r"\b(ttl|expiry|expires|lifetime|timeout|seconds|length|limit|count|size|header|prefix|scopes?"
    r"|endpoint|issuer|audience|provider|policy|store|format|field|var|env|user|username)$"
)
_SUSPECT_NAME = re.compile(r"\b(keys?|tokens?|secrets?|passwords?|auth|session|code)\b")
_HARMLESS_NAME = re.compile(
    r"^(use|no|enable|disable|skip|require|allow|is|max|min)\b"
    r"|\b(project|space|issue|team|sort|partition|primary|foreign|cache|routing|public) keys?$"
    r"|\b(lang|language|locale|country|currency|region) code$"
)
_HARMLESS_SETTING = re.compile(r"jira key=[A-Z]{2,10}|.*\btokens=\d{1,7}")  # a project, a count
_PLAIN_NAME = re.compile(
    r"\b(ids?|uuid|guid|sha|commit|rev|revision|version|name|model|region|host|file|path|dir"
    r"|type|mode|method|url|uri|agent|bucket|branch|project|workspace|tenant)$"
)
_DOCUMENT_NAME = re.compile(
    r"\b(page|sheet|spreadsheet|doc|document|folder|board|notion database)$"
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")

_SWITCH = re.compile(
    r"true|false|none|null|auto|default|enabled|disabled|required|optional"
    r"|basic|bearer|oauth2?|oidc|token|api[-_]?key|header|cookie|ntlm|kerberos",
    re.I,
)
_PATH = re.compile(r"(/|~/|\.\.?/|[A-Za-z]:\\)")
_PATH_OF_A_KEY = re.compile(
    r"(~|\.\.?|/(etc|run|var|home|root|opt|srv|mnt|tmp|usr|app|data|secrets?|Users))/.*"
    r"|[A-Za-z]:\\.*|/.*\.(json|pem|key|p8|p12|pfx|crt|txt|ya?ml|toml|env)"
)
_DOCUMENT_URL = re.compile(r"\b(page|sheet|spreadsheet|doc|document|folder|board) ur[il]$")
_DOCUMENT_ID = re.compile(r"/(d|folders)/[\w-]+|(?<=[/-])[0-9a-f]{32}(?=$|[?#])")
_KNOWN_PREFIX = re.compile(
    r"(sk|pk|rk|tok|key|pat|gh[pousr]|github_pat|glpat|xox[a-z]|hf|ntn|secret|tvly)[-_][\w-]{8,}"
)
_RUN = re.compile(r"[A-Za-z0-9]{12,}")
_HEX = re.compile(r"[0-9a-f]{16,}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)
_ODD_SIGN = re.compile(r"[!#$%^&\"]")

_URL = re.compile(r"\b([a-zA-Z][\w+.-]{0,31})://([^\s\"']+)")
_BARE_LOGIN = re.compile(r"[\w.-]+:([^\s/]+)@(tcp\(|[\w.-]+(:\d+|/))")
_SCHEMES = "(?i:bearer|basic|token|apikey|bot)"
_SCHEME = re.compile(rf"\b{_SCHEMES} +([^\s\"',;]+)")
_VALUE = r"""(?:"([^"]*)"|'([^']*)'|([^\s;&,"'{}]+))"""
_PAIR = re.compile(rf"""(?<![\w.-])([\w.-]{{1,64}})["']? ?[=:] ?(?:{_SCHEMES} +)?{_VALUE}""")
_FLAG = re.compile(rf"(?<!\S)--([\w-]{{1,64}}) +(?!-){_VALUE}")


def secrets_in(name: str, value: str, depth: int = 0) -> Iterator[str]:
    value = value.strip()
    if len(value) < _SHORTEST or depth > _DEEPEST:
        return
    words = " ".join(_WORD.findall(name[:256])).lower()
    if _is_secret(words, value):
        yield value
        if _SECRET_NAME.search(words) and words.endswith("s") and "," in value:  # a list of keys
            for part in value.split(",")[:_MOST_PARTS]:
                yield from secrets_in(name, part, depth + 1)
    for found in list(_SCHEME.finditer(value))[:_MOST_PARTS]:
        if _SECRET_NAME.search(words) or _has_digit_and_letter(found[1]):
            yield from secrets_in("token", found[1], _DEEPEST)
    for scheme, rest in _URL.findall(value)[:_MOST_PARTS]:
        if _DOCUMENT_URL.search(words):
            rest = _DOCUMENT_ID.sub("", rest, count=1)
        yield from _in_url(scheme, rest, depth)
    login = _BARE_LOGIN.match(value)
    if login and not value.rpartition("@")[2].startswith("sha256:"):
        yield from secrets_in("password", login[1], _DEEPEST)
    rest = _URL.sub(" ", value)
    for inner, *texts in (_PAIR.findall(rest) + _FLAG.findall(rest))[:_MOST_PARTS]:
        # `theme=dark` is no secret, though the cookie that holds it is.
        is_cookie = words.endswith("cookie")
        if not re.fullmatch(r"sha\d*", inner):
            yield from secrets_in("session" if is_cookie else inner, "".join(texts), depth + 1)


def secrets_in_arguments(arguments: Sequence[str]) -> Iterator[str]:
    for before, argument in pairwise(["", *arguments]):
        is_value = before.startswith("-") and "=" not in before and not argument.startswith("-")
        yield from secrets_in(before if is_value else "", argument)


def _is_secret(name: str, value: str) -> bool:
    if _SWITCH.fullmatch(value) or _URL.match(value):
        return False
    if _HARMLESS_SETTING.fullmatch(f"{name}={value}"):
        return False
    is_harmless = _HARMLESS_NAME.search(name)
    is_about = _ABOUT_A_SECRET.search(name)
    is_plain = is_about or _PLAIN_NAME.search(name)
    is_named = _SECRET_NAME.search(name) or (_SECRET_WORD.search(name) and not is_plain)
    if is_named and not is_harmless:
        return not _PATH_OF_A_KEY.fullmatch(value)  # a password may begin with a slash too
    if _PATH.match(value) or re.search(r"[\s:@{]|=[^=]", value):
        return False  # if it holds a secret, that is one of its parts
    if _KNOWN_PREFIX.fullmatch(value) and (_has_digit_and_letter(value) or _RUN.search(value)):
        return True
    if _PLAIN_NAME.search(name) and not name.endswith(("session id", "secret id")):
        return False
    if _DOCUMENT_NAME.search(name) and not _SUSPECT_NAME.search(name):
        return False
    if _SUSPECT_NAME.search(name) and not is_harmless and not is_about:
        is_words = all(word.isalpha() and len(word) < 16 for word in re.split(r"[-_., ]", value))
        return len(value) >= 7 and not is_words
    is_password = len(value) >= 8 and _ODD_SIGN.search(value) and _has_digit_and_letter(value)
    return bool(is_password) or _looks_random(value)


def _in_url(scheme: str, rest: str, depth: int) -> Iterator[str]:
    # People leave `@`, `/` and `#` unescaped in a password.
    found = re.match(r"([^/?#:@]*)(?::(?!\d+[/?])(.*))?@", rest)
    if found:
        rest = rest[found.end() :]
        user = found[1]
        password = found[2] or ""
        yield from secrets_in("", unquote(user), _DEEPEST)
        if password in (user, scheme, *re.split(r"[/:?]", rest)) or len(password) < _SHORTEST:
            if password:  # `postgres:postgres@`: by itself the word gives nothing away
                yield f"{user}:{password}@"
        else:
            yield from (password, unquote(password))
    path, _, query = rest.replace("#", "?").replace(";", "?").partition("?")
    for segment in path.split("/")[1:_MOST_PARTS]:
        if "@" not in segment and _looks_random(segment):  # after `@` comes a revision
            yield from (segment, unquote(segment))
    for pair in re.split(r"[&?]", query)[:_MOST_PARTS]:
        name, has_name, value = pair.partition("=")
        name, value = (name, value) if has_name else ("", name)
        plain = unquote_plus(value)
        inside = list(secrets_in(name, plain, depth + 1))
        yield from inside
        if plain in inside or (plain != value and any(secrets_in(name, value, _DEEPEST))):
            yield from (value, plain)


def _looks_random(value: str) -> bool:
    if _HEX.fullmatch(value):
        return _has_digit_and_letter(value)
    for run in _RUN.findall(value):
        turns = sum(a.isdigit() != b.isdigit() for a, b in pairwise(run))
        humps = sum(a.isupper() != b.isupper() for a, b in pairwise(run))
        if turns >= 4 or (len(run) >= 16 and (turns >= 3 or humps > len(run) * 0.45)):
            return True
        if len(run) >= 20 and turns and (len(run) >= 28 or run.isupper()):
            return True
    return False


def _has_digit_and_letter(value: str) -> bool:
    return any(map(str.isdigit, value)) and any(map(str.isalpha, value))
