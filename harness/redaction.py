"""Recognises credentials in files, data and text, and hides them.

A value counts by its own form, as a provider's token or a URL with a password does, or by the
name that it stands under. Games have keys and tokens too, so the vaguer a name is, the more its
value must look like a credential.
"""

import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath, PureWindowsPath
from typing import Any

HIDDEN = "<hidden>"
# The key of `{from_env: NAME}`, which stands in a spec for the value of a variable.
FROM_ENV = "from_env"

# These match the end of a name, in lower case and with `_` between its words.
_SURE_NAME = re.compile(
    r"(?:pass_?(?:word|phrase)|passwd|(?:^|_)(?:pwd|credential|creds|authorization|bearer)"
    r"|(?:api|access|account|app|application|auth|client|consumer|deploy|encryption|licen[cs]e"
    r"|private|secret|service|signing|ssh|storage|subscription|wandb)_?key(?:_id|_base)?"
    r"|(?:api|access|auth|bearer|bot|gh|github|gitlab|hf|hub|refresh|sas|session|slack)_?token"
    r"|(?:api|app|client|consumer|jwt|shared|signing|webhook)_?secret)s?(?:_\d+)?$"
)
_LIKELY_NAME = re.compile(r"(?:^|_)(?:token|secret)s?(?:_\d+)?$")
_VAGUE_NAME = re.compile(r"(?:^|_)(?:keys?|auth|pass|pw|pat|cookie|sig|signature)(?:_\d+)?$")
# Environment variables are written in capitals, and are no part of a game.
_VARIABLE_NAME = re.compile(r"[A-Z\d_]+_(?:KEY|TOKEN|SECRET|PASS|PAT|AUTH)(?:_\d+)?")

_NO_VALUE = re.compile(
    r"(?i:|true|false|yes|no|on|off|none|null|auto|[01])|<.*>|\[\w*\]|\$\{?\w+\}?|\{\w*\}"
)
_FILE = re.compile(
    r"(?:~|\.\.?|[A-Za-z]:)[/\\].*|(?:/[a-z\d_.-]+){2}(?:/.*)?"
    r"|[\w./\\-]+\.(?:json|ya?ml|toml|txt|pem|key|ini|cfg|env)"
)
# What words and identifiers lack: letters after digits, long runs, and capitals around a dash.
_NO_WORDS = re.compile(
    r"\d[A-Za-z]+\d|\d[A-Za-z]{2}|\d{4}|[A-Z]{2}-[A-Z\d]|[a-z]{20}|[A-Z]{20}|(?:[a-z][A-Z]{2}.*?){2}"
)
_TOKEN = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?s:.*?)(?:-----END [A-Z ]*-----|\Z)"
    r"|(?<![\w-])(?:(?:AKIA|ASIA)[A-Z\d]{16}|AIza[\w-]{30,}|ya29\.[\w-]{20,}"
    r"|(?:gh[pousr]|hf|npm|gsk|r8|[sr]k_live|[sr]k_test)_[A-Za-z\d]{20,}"
    r"|(?:github_pat_|wandb_v1_|glpat-|xox[abeprs]-|pypi-AgE|dckr_pat_)[\w-]{16,}"
    r"|(?:sk|xai|nvapi)-(?=[\w-]*[A-Z\d])[\w-]{20,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"
    r"|(?<=\bBearer )(?=[a-z]*[A-Z\d_-])[\w.~+/=-]{8,}"
    r"|(?<=hooks\.slack\.com/services/)[\w/]+|(?<=discord\.com/api/webhooks/)[\w/-]+"
)
_LOGIN = re.compile(r"(?<=://)(?P<user>[^\s/:@'\"]*)(?::(?P<password>(?!\d+/)[^\s'\"]{1,300}))?@")
# The beginning of `name=value`, `name: value` or `--name value`, and the value that follows.
_NAMED = re.compile(
    r"(?<![\w.-])(?:(?P<name>[\w.-]++)[\"']?[ \t]*(?:=|:(?!//))[ \t]*|"
    r"(?P<flag>--?[\w-]++)[\"']?,? +(?!-))"
)
_VALUE = re.compile(
    r"""\"([^"\n]*)"|'([^'\n]*)'|\[([^][\n]*)\]|((?:(?:Basic|Bearer|Token) )?[^\s,;&'"{}\]]+)"""
)
# A value may hold names itself. Looking for them in a longer one would take quadratic time.
_LONGEST_REREAD = 1000

_FILE_NAME = re.compile(
    r"\.env(?:\..*)?|.*\.(?:env|pem|key|p8|p12|pfx|ppk|jks|keystore|kdbx|tfvars|ulf)"
    r"|[._]netrc|\.(?:pgpass|pypirc|npmrc|htpasswd|boto|s3cfg|git-credentials)|kubeconfig"
    r"|id_(?:rsa|dsa|ecdsa|ed25519)\w*|(?:.*[._-])?(?:credentials?|service[_-]?account)"
    r"(?:[._-].*)?(?<!\.py)(?<!\.lua)"
)
_FOLDERS = {".ssh", ".aws", ".azure", ".gnupg", ".kube", ".docker"}
_SOURCE_SUFFIXES = (".py", ".lua")
# Credentials are short, so a larger file is data.
_MOST_BYTES = 2**20

_PATH = r"(?:file://)?(?:~?/|[A-Za-z]:[/\\]|\\\\)"
_WHOLE_PATH = re.compile(rf"{_PATH}\.?\w[^\n,;]*")
_PATH_IN_TEXT = re.compile(
    rf"""(?<=['"]){_PATH}\.?\w[^\n'"]*(?=['"])"""
    rf"""|(?<![^\s=,(\[{{`'"]){_PATH}\.?\w[^\s'"`,;:/\\]*+[/\\][^\s'"`,;:)\]}}]*"""
)

# The credentials that this process has been given.
_known: set[str] = set()
# A shorter one would be found all over a message.
_LEAST_KNOWN_LENGTH = 6


def is_credential(name: object, value: object) -> bool:
    """Return whether `value` is a credential or holds one, when it stands under `name`."""
    return any(True for _ in find({name: value}))


def find(data: Any) -> Iterator[tuple[Any, ...]]:
    """Yield the keys that lead to each credential in nested mappings and lists."""
    return (path for path, _, _ in _credentials(data))


def find_hidden(data: Any) -> Iterator[tuple[Any, ...]]:
    """Yield the keys that lead to each place where `redact` has hidden a credential."""
    stand_in = "0Hidden0Key0"
    refilled = _each_text(data, lambda text: text.replace(HIDDEN, stand_in))
    return (path for path, text, _ in _credentials(refilled) if stand_in in text)


def redact(data: Any) -> Any:
    """Return a copy of nested data with `HIDDEN` for each credential.

    A list of texts is also read as a command line, so the word after `--password` is hidden.
    """
    return _replaced(data, {path: shown for path, _, shown in _credentials(data)}, ())


def redact_command(words: Sequence[str]) -> list[str]:
    """Return a command line with `HIDDEN` for each credential."""
    return list(redact(list(words)))


def redact_text(text: str) -> str:
    """Return text with `HIDDEN` for tokens, the passwords of URLs, and values after their names."""
    return _redact_named(_redact_forms(text))


def for_sharing(data: Any) -> Any:
    """Return data or a text for other people: redacted, and with only the end of absolute paths."""
    return _each_text(redact(data), lambda text: _without_folders(redact_message(text)))


def remember(data: Any) -> None:
    """Have `redact_message` hide the credentials in this data or command line from now on."""
    for _, text, shown in _credentials(data):
        parts = re.fullmatch("(.*?)".join(map(re.escape, shown.split(HIDDEN))), text, re.DOTALL)
        _known.update(filter(None, parts.groups() if parts else ()))


def has_remembered(content: bytes) -> bool:
    """Return whether YAML or JSON holds a credential that is remembered."""
    forms = (form for v in _known.copy() for form in (v, json.dumps(v)[1:-1], v.replace("'", "''")))
    return any(form.encode(errors="replace") in content for form in forms)


def redact_message(text: str) -> str:
    """Return a sentence without the credentials that are remembered, quoted or known by form.

    Unlike `redact_text`, it leaves the words after a name alone, as in "api_key: unknown key".
    """
    for value in sorted(_known, key=len, reverse=True):
        if len(value) < _LEAST_KNOWN_LENGTH:
            break
        text = text.replace(value, HIDDEN).replace(repr(value)[1:-1], HIDDEN)
        # A message may have cut a long value short.
        text = re.sub(rf"{re.escape(value[:16])}\S*?(?=\.\.\.)", HIDDEN, text)
    return _redact_named(_redact_forms(text), only_literals=True)


def is_credential_file(path: Path) -> bool:
    """Return whether a file is for credentials by its name, or has one in its text.

    In source code only a literal counts, so a module that reads its key from elsewhere does not.
    """
    if has_credential_name(path):
        return True
    try:
        content = path.read_bytes() if path.stat().st_size <= _MOST_BYTES else b""
    except OSError:
        return False
    is_wide = content.startswith((b"\xff\xfe", b"\xfe\xff"))
    text = content.decode("utf-16" if is_wide else "utf-8", errors="replace")
    if "\0" in text:
        return False
    if _redact_forms(text) != text:
        return True
    if path.suffix in _SOURCE_SUFFIXES:
        return _redact_named(text, only_literals=True) != text
    is_one_word = len(text.split()) == 1
    return (is_one_word and _counts(path.stem, text.strip())) or _redact_named(text) != text


def has_credential_name(path: PurePath) -> bool:
    """Return whether a file's name or folder is one that tools keep credentials under."""
    return bool(_FILE_NAME.fullmatch(path.name.lower())) or path.parent.name in _FOLDERS


def is_variable(value: object) -> bool:
    """Return whether a value is `{from_env: NAME}`."""
    return isinstance(value, Mapping) and value.keys() == {FROM_ENV}


@functools.lru_cache(maxsize=1024)
def _kind_of_name(name: str) -> re.Pattern[str] | None:
    """Return the surest of the three patterns that a name fits, if it fits any."""
    if _VARIABLE_NAME.fullmatch(name.rpartition(".")[2]):
        return _SURE_NAME
    words = re.sub(r"(?<=[a-z\d])(?=[A-Z])|[\W_]+", "_", name).lower()
    return next((p for p in (_SURE_NAME, _LIKELY_NAME, _VAGUE_NAME) if p.search(words)), None)


def _counts(name: object, value: object) -> bool:
    """Return whether this name makes a credential of a single value."""
    kind = _kind_of_name(str(name))
    if kind is None or isinstance(value, bool) or not isinstance(value, str | int):
        return False
    text = str(value).strip()
    if _NO_VALUE.fullmatch(text) or _FILE.fullmatch(text):
        return False
    if text.isdecimal():
        return len(text) >= (4 if kind is _SURE_NAME else 12)
    if kind is _SURE_NAME:
        return True
    if kind is _LIKELY_NAME:
        return " " not in text.replace(", ", "") and len(text) >= (8 if text.isalpha() else 6)
    return _looks_random(text)


def _looks_random(text: str) -> bool:
    return len(text) >= 8 and " " not in text and bool(_NO_WORDS.search(text[:200]))


def _credentials(
    data: Any, path: tuple[Any, ...] = (), names: tuple[object, ...] = ()
) -> Iterator[tuple[tuple[Any, ...], str, str]]:
    """Yield (keys, text, what to show instead). `names` are those that the data stands under."""
    if is_variable(data):
        return
    if isinstance(data, Mapping):
        # A record may hold a name beside its values, as {key, from, to} and {name, value} do.
        labels = [data[key] for key in ("key", "name") if isinstance(data.get(key), str)]
        sure = [name for name in names if _kind_of_name(str(name)) is _SURE_NAME]
        for key, member in data.items():
            above = (*names, *labels) if key in ("value", "from", "to") else sure
            yield from _credentials(member, (*path, key), (*above, key))
    elif isinstance(data, list | tuple):
        for index, (before, member) in enumerate(zip([None, *data], data, strict=False)):
            is_value = str(before).startswith("-") and not str(member).startswith("-")
            flags = [before] if is_value and "=" not in str(before) else []
            yield from _credentials(member, (*path, index), (*names, *flags))
    elif any(_counts(name, data) for name in names):
        yield path, str(data), HIDDEN
    elif isinstance(data, str):
        # In one word of a command, a value runs to the end, whatever signs it has.
        name, _, value = data.partition("=")
        is_whole = re.fullmatch(r"[\w.-]+", name) and not value.startswith("{")
        shown = f"{name}={HIDDEN}" if is_whole and _counts(name, value) else redact_text(data)
        if shown != data:
            yield path, data, shown


def _replaced(data: Any, new: Mapping[tuple[Any, ...], str], path: tuple[Any, ...]) -> Any:
    if isinstance(data, Mapping):
        return {key: _replaced(member, new, (*path, key)) for key, member in data.items()}
    if isinstance(data, list | tuple):
        return [_replaced(member, new, (*path, index)) for index, member in enumerate(data)]
    return new.get(path, data)


def _each_text(data: Any, change: Callable[[str], str]) -> Any:
    if isinstance(data, Mapping):
        return {key: _each_text(member, change) for key, member in data.items()}
    if isinstance(data, list):
        return [_each_text(member, change) for member in data]
    return change(data) if isinstance(data, str) else data


def _without_folders(text: str) -> str:
    pattern = _WHOLE_PATH if _WHOLE_PATH.fullmatch(text) else _PATH_IN_TEXT
    return pattern.sub(lambda path: f".../{PureWindowsPath(path[0]).name}", text)


def _redact_forms(text: str) -> str:
    return _LOGIN.sub(_redact_login, _TOKEN.sub(HIDDEN, text))


def _redact_login(login: re.Match[str]) -> str:
    """Hide the password in a URL, or a token that stands in place of the user."""
    user, password = login["user"], login["password"]
    is_token = _looks_random(user) and not _NO_VALUE.fullmatch(user)
    if password is None:
        return f"{HIDDEN}@" if is_token else login[0]
    if _NO_VALUE.fullmatch(password):
        return login[0]
    return f"{HIDDEN if is_token and len(user) >= 20 else user}:{HIDDEN}@"


def _redact_named(text: str, only_literals: bool = False) -> str:
    parts, done, read = [], 0, 0
    for named in _NAMED.finditer(text):
        name = named["name"] or named["flag"]
        if only_literals and name.isupper():  # A program's constant, such as OBS_KEY.
            name = name.lower()
        if named.start() < max(done, read) or not _kind_of_name(name):
            continue
        if (value := _VALUE.match(text, named.end())) is None:
            continue
        if len(value[0]) > _LONGEST_REREAD:
            read = value.end()
        group = value.lastindex or 0
        if only_literals and group > 2:
            continue
        if FROM_ENV not in value[0] and _counts(name, value[group]):
            parts += [text[done : value.start(group)], HIDDEN]
            done = value.end(group)
    return "".join([*parts, text[done:]])
