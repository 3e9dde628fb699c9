"""Finding keys, tokens and passwords in any text: prose, chats, code or configuration.

A secret is known by its provider's prefix, by the name that it is given, or by its place in a URL.
Looking random is never enough, since hashes, ids and encoded images do too. Searches for fixed
text pick the few places that the slower patterns are tried on.
"""

import re
import string
from collections.abc import Iterator
from typing import NamedTuple

PRIVATE_KEY = "private key"

_LONGEST_NAME, _LONGEST_PASSWORD, _LONGEST_SECRET = 24, 200, 8192  # characters
_PROVIDERS = {
    "Anthropic key": r"sk-ant-[\w-]{20,}",
    "OpenRouter key": r"sk-or-[\w-]{20,}",
    "OpenAI-style key": r"sk-(?:proj|svcacct|admin|lf)-[\w-]{20,}|sk-[\w-]{32,}|sk-[^\W_]{20,}",
    "Hugging Face token": r"(?:hf|api_org)\\?_[^\W_]{30,}",
    "GitHub token": r"gh[pousr]\\?_[^\W_]{30,}|github_pat_\w{30,}",
    "GitLab token": r"gl(?:pat|dt|rt|ptt|cbt|oas)-[\w-]{20,}(?:\.\w{2}\.\w{9})?",
    "Google key": r"AIza[\w-]{30,40}|GOCSPX-[\w-]{24,}|ya29\.(?:c\.)?[\w-]{30,}|1//0[\w-]{40,}",
    "AWS key": r"(?:AKIA|ASIA)[A-Z0-9]{16}|ABSKQmVk[A-Za-z0-9+/]{60,}=*",
    "Azure key": r"[\w.~-]{3}\dQ~[\w.~-]{31,34}|[^\W_]{52}JQQJ99[^\W_]{18,}",
    "Slack token": r"(?:xox[a-z]|xapp)-\d[\w-]{18,}",
    "webhook": r"hooks\.slack\.com/\w+/[\w/]{30,}|discord(?:app)?\.com/api/webhooks/\d+/[\w-]{30,}",
    "Stripe key": r"[sr]k_(?:live|test)_[^\W_]{16,}|whsec_[A-Za-z0-9+/]{24,}=*",
    "Twilio key": r"SK[0-9a-f]{32}",
    "SendGrid key": r"SG\.[\w-]{16,}\.[\w-]{30,}",
    "Mailgun key": r"(?<!\w[_-])key-[0-9a-f]{32}",
    "Mailchimp key": r"[0-9a-f]{32}-us\d\d?",
    "npm token": r"npm_[^\W_]{30,}",
    "PyPI token": r"pypi-(?:Ag[\w-]{30,}|[\w-]{60,})",
    "Docker token": r"dckr_[po]at_[\w-]{20,}",
    "Groq key": r"gsk_[^\W_]{30,}",
    "Replicate token": r"r8_[^\W_]{30,}",
    "xAI key": r"xai-[^\W_]{30,}",
    "Perplexity key": r"pplx-[^\W_]{30,}",
    "NVIDIA key": r"nvapi-[\w-]{40,}",
    "Databricks token": r"dapi[0-9a-f]{32}(?:-\d)?",
    "DigitalOcean token": r"do[por]_v1_[0-9a-f]{64}",
    "Shopify token": r"shp(?:at|ca|pa|ss)_[0-9a-fA-F]{32}",
    "Square token": r"EAAA[\w-]{60}",
    "Vercel token": r"vc[kpi]_[^\W_]{40,}",
    "Resend key": r"re_[^\W_]{8}_[^\W_]{24}",
    "Mapbox token": r"sk\.eyJ[\w-]{40,}\.[\w-]{20,}",
    "Sentry token": r"sntry[su]_[\w+/=]{60,}",
    "Heroku key": r"HRKU-[\w-]{36,}",
    "Atlassian token": r"ATATT3[\w=-]{40,}",
    "Telegram token": r"(?:bot)?\d{8,10}:(?:AA[\w-]{30,36}|[\w-]{35})",
    "Discord token": r"[MNO][\w-]{23,27}\.[\w-]{6}\.[\w-]{27,40}",
    "JSON web token": r"eyJ[\w-]{8,2000}+\.eyJ[\w-]++\.[\w-]{16,}",
    "API key": r"(?:sk|sbp|sb_secret|secret|ntn|lin_api|lsv2_(?:pt|sk)|pcsk|tgp_v1|wandb_v1|rpa"
    r"|glsa|figd|nfp)_[\w-]{32,}|(?:csk|tvly|PMAK|sq0(?:atp|csp)|xkeysib)-[\w-]{22,}"
    r"|(?:hvs|dp\.pt|pat[^\W_]{14})\.[\w-]{24,}|AGE-SECRET-KEY-1\w{58}|fw_[^\W_]{22,}",
}
_KINDS = list(_PROVIDERS)
_WORD_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))"  # also after an escape
_TOKEN = re.compile(
    _WORD_START + "(?:" + "|".join(f"({p})" for p in _PROVIDERS.values()) + r")(?![A-Za-z0-9])",
    re.ASCII,
)
_TOKEN_BYTES = (string.ascii_letters + string.digits + "_-.:/+=~\\").encode()
_AS_RUNS = bytes(ord("a") if byte in _TOKEN_BYTES else ord(" ") for byte in range(256))
_LONG_RUN = re.compile(b"a" * 20 + b"a*")

_GAP = r"""(?:[\s"'`,+>#*]|\\+[nr])*+"""  # between the lines of a key that is quoted in code
_KEY_BLOCK = re.compile(
    rf"-----BEGIN[ A-Z0-9]{{0,20}} PRIVATE KEY[ A-Z]{{0,6}}-----(?:{_GAP}[\w-]+: [^\n\\]+){{0,3}}"
    rf"(?:{_GAP}[A-Za-z0-9+/=]{{12,}}+)++"
    rf"(?:(?:{_GAP}[A-Za-z0-9+/=.]++){{0,2}}{_GAP}-----END[ A-Z0-9]{{0,40}}-----)?"
)
_IN_A_URL = re.compile(r"""://[^\s/:@"']{0,100}:(?P<value>[^\s/"'<>]{3,200})@[\w\[]""")
_AS_A_USER = re.compile(r"://(?P<value>[A-Za-z0-9]{32,200})@\w")
_AFTER_A_USER = re.compile(r"""curl [^\n]{0,200}?(?:-u|--user) ["']?[\w.@-]+:(?P<value>[^\s"']+)""")

# In lower case, the last word of any name that a secret is given.
_LAST_WORDS = [re.compile(word) for word in (b"key", b"token", b"secret", b"pass", b"pwd")]
_LAST_WORDS += [re.compile(word) for word in (b"bearer", b"auth", b"credential", b"sig=")]
_GIVEN = re.compile(
    r"""
    (?: (?:key(?:_base)?|token|secret|pass(?:word|wd|phrase)?|pwd|auth(?:orization)?|credentials?)
        (?P<link>
            (?: :\ ?[\w.\[\]|\ ]{1,40}?\ ?= (?=\ ?["'])            # name: type = "value"
              | \\*["'],(?=\ ?\\*["'][^"']+["']\))                 # get("NAME", "default")
              | [\\"'`*\]]{0,4}[ \t]*(?::[=-]|=>|[:=>])(?!=)       # name = value, <name>value
            ) [*\ \t]{0,40}
          | (?P<prose>                                             # the key for staging is value
              (?:\ (?!hash|address|id\b|digest|fingerprint)[\w'()-]{1,20}){0,5}?
              (?:\ is:?|\ was|:)\s{1,3} )
          | \ )                                                    # --api-key value
        (?:(?:bearer|basic|token)\ )?
      | bearer\ | (?<=[?&])sig= )
    (?:\s{0,3}```\w*\n)?
    (?:(?P<quote>\\*["'`])|\*\*)?
    (?P<value>(?:(?![\\"'`<>]|&\w+=)[!-~]){6,2000}+)
    """,
    re.IGNORECASE | re.VERBOSE | re.ASCII,
)
_NAMES_A_PASSWORD = re.compile(r"(?i:pass(?:word|wd|phrase)|[_.-]pass|pwd|secret)\Z|SECRET_KEY\Z")
_NAMES_A_CREDENTIAL = re.compile(
    r"(?i:(?:api|access|secret|private|auth|account|subscription|app|application|master|signing"
    r"|encryption|bot|refresh|admin|service|azure|ai|twilio|wandb|\b(?:my|our)(?: \w+)?)"
    r"[ _.-]?(?:key|token)|key_base|authorization)\Z|[A-Z]_(?:KEY|TOKEN)\Z"
)
_NAMES_AN_ID = re.compile(
    r"(?:pub|public|publishable|page|next|continuation|sync|cache|idempotency|primary|foreign|row"
    r"|partition|sort|object|s3|gpg|host|site|hashed)[ _.-]?(?:key|token|password)\Z",
    re.IGNORECASE,
)
_KEY_TEXT = re.compile(r"[\w+/.~%:|-]{16,}=*")
_FILLER = re.compile(
    r"your|YOUR|Your|example|EXAMPLE|xxxxx|XXXXX|0{12}|\*{3}|\.{3}|[_-](?:here|HERE)\b"
)
_NO_PASSWORD = re.compile(
    r"""
    ^[{%\[(] | \{\w*\} | ^\$(?:[{(]|[A-Z_]+\d?$|[a-z_]+$)      # a template's or a shell's variable
    | ^\$\w\w?\$ | ^\w+:// | ^[~.]?/[a-z]+/ | ^[\d:./-]+(?:$|[?,])  # a hash, a place or a number
    | (?i: ^(?:my|new|old|the|test|secure)?[_-]?(?:pass(?:word|wd)?|pwd|secret|token|string)[\d!]*$
         | change_?me | placeholder | redacted | dummy )
    """,
    re.VERBOSE,
)
_CODE = re.compile(
    r"""
    [A-Za-z_][\w.]*[(\[] | [A-Za-z_]\w*(?:\.[A-Za-z_]\w*)+$    # a call, an item or an attribute
    | (?:[A-Z]{0,2}[a-z]{2,}+)++$ | [a-z]*_[a-z_]+\d?$ | [A-Z_]+\d?$  # a name
    """,
    re.VERBOSE,
)
_UNBROKEN = re.compile(r"[A-Za-z0-9]{20}")
_CHANGE = re.compile(r"[a-z](?=[A-Z0-9])|[A-Z](?=[A-Z]?[0-9])|[0-9](?=[A-Za-z])")


class Secret(NamedTuple):
    """Where a secret stands in a text."""

    start: int
    end: int
    kind: str
    opening: int  # where the text that gives it away starts, such as its name


def find_secrets(text: str) -> list[Secret]:
    """The secrets in a text, in order. None of them overlap."""
    plain = text.encode("ascii", "replace").lower()  # a byte for each character
    found = [*_by_shape(text, plain), *_by_place(text), *_by_name(text, plain)]
    apart: list[Secret] = []
    for secret in sorted(found, key=lambda secret: secret.start):
        if apart and secret.start < apart[-1].end:
            apart[-1] = apart[-1]._replace(end=max(apart[-1].end, secret.end))
        else:
            apart.append(secret)
    return apart


def safe_cut(text: str, start: int, end: int) -> int:
    """Where to cut a long text: at `end`, or earlier if a cut there would hide a secret."""
    reach = min(_LONGEST_SECRET, (end - start) // 2)
    cut = reach
    for secret in reversed(find_secrets(text[end - reach : end + _LONGEST_SECRET])):
        if secret.opening < cut < secret.end + 3:  # what closes it tells too, as `@host` does
            cut = secret.opening
    return end - reach + cut


def _by_shape(text: str, plain: bytes) -> Iterator[Secret]:
    for run in _LONG_RUN.finditer(plain.translate(_AS_RUNS)):
        for token in _TOKEN.finditer(text, *run.span()):
            is_slug = not (_UNBROKEN.search(token[0]) or _looks_random(token[0]))
            if not (is_slug or len(set(token[0][-16:])) < 3 or _FILLER.search(token[0])):
                yield Secret(*token.span(), _KINDS[(token.lastindex or 0) - 1], token.start())
    if "PRIVATE KEY" in text:
        for block in _KEY_BLOCK.finditer(text):
            yield Secret(*block.span(), PRIVATE_KEY, block.start())


def _by_place(text: str) -> Iterator[Secret]:
    for pattern in (_IN_A_URL, _AS_A_USER, _AFTER_A_USER):
        for found in pattern.finditer(text):
            if not _is_a_placeholder(found["value"]):
                yield Secret(*found.span("value"), "password", found.start())


def _by_name(text: str, plain: bytes) -> Iterator[Secret]:
    for pattern in _LAST_WORDS:
        position = 0
        while word := pattern.search(plain, position):
            position = word.end()
            if not (given := _GIVEN.match(text, word.start())):
                continue
            opening, start = max(word.start() - _LONGEST_NAME, 0), given.start("value")
            name = text[opening : max(given.start("link"), word.end())]
            value = given["value"]
            if not given["quote"]:
                value = value.partition(";")[0].rstrip(".,:)}]*?")
            if len(value) > _LONGEST_PASSWORD:  # or each word within it would read it again
                position = given.end()
            if _NAMES_AN_ID.search(name) or _is_a_placeholder(value):
                continue
            if _is_a_password(value, name, given):
                yield Secret(start, start + len(value), "password", opening)
            elif (key := _KEY_TEXT.match(value)) and _is_a_key(key[0], name, given):
                yield Secret(start, start + key.end(), "API key", opening)


def _is_a_password(value: str, name: str, given: re.Match[str]) -> bool:
    """Whether the value that is `given` to `name` is a password, rather than a word or code."""
    link, quote = given["link"], given["quote"]
    if link in (None, " ") or not _NAMES_A_PASSWORD.search(name):
        return False
    if given["prose"] and (len(value) < 8 or name.lower().endswith("secret")):
        return False
    is_odd = bool(_CHANGE.search(value) or re.search(r"\w[!@#^&*]+\w", value))
    if not quote:
        return is_odd and not _CODE.match(value)
    is_assigned = "=" in link and name.lower().endswith("password") and "_" not in value
    return (is_odd or is_assigned) and given.string.startswith(quote, given.end())


def _is_a_key(value: str, name: str, given: re.Match[str]) -> bool:
    """Whether the value that is `given` to `name` is a key, rather than an id or code."""
    if not _looks_random(value) or _CODE.match(given["value"].rstrip(".,:;)")):
        return False
    if given["link"] is None or _NAMES_A_CREDENTIAL.search(name) or _NAMES_A_PASSWORD.search(name):
        return True
    # A bare `key` or `token` also names hashes and ids, which are shorter or in one case.
    return len(value) >= 30 and value not in (value.lower(), value.upper())


def _is_a_placeholder(value: str) -> bool:
    return bool(_FILLER.search(value) or _NO_PASSWORD.search(value))


def _looks_random(value: str) -> bool:
    """Whether digits and cases alternate as they do in a key, rather than in a name or a slug."""
    return 8 * len(_CHANGE.findall(value)) >= len(value)
