"""Keeps credentials out of params, logs and errors."""

import os
import re

MASK = "***"
# A shorter value would mask ordinary words and numbers.
_SHORTEST_SECRET = 8

_SERVICES = (
    "anthropic|aws|azure|clearml|comet|databricks|discord|gcp|github|gitlab|hf|hub|huggingface|kaggle|mlflow"
    "|neptune|openai|slack|telegram|wandb"
)
_WORD_START = r"(?:(?<![a-z0-9])|(?-i:(?<=[a-z])(?=[A-Z])))"
# How a secret's name ends. Only whole words count, so `tokenizer`, `max_tokens` and `eos_token` are none.
_NAME = (
    rf"(?:{_WORD_START}(?:password|passwd|passphrase|secret|credential|authorization|apprise[-_]?url"
    rf"|(?:{_SERVICES}|api|secret|access|private|auth)[-_]?(?:key|token)"
    r"|(?:bearer|refresh|session|tracking|bot)[-_]?token)s?|(?<!\w)(?<!\w-)token)"
)
_QUOTED = r"""(?<=")[^"\n]{1,1024}(?=")|(?<=')[^'\n]{1,1024}(?=')"""
# Each is what comes before a secret, and the secret.
_PLACES = (
    (r"://[^/\s:@]{0,256}:", r"[^/\s]{1,1024}(?=@)"),  # a URL's password
    (r"https?://", r"[^/\s:@]{8,256}(?=@)"),  # a token in place of a URL's user
    (r"[?&][\w-]{0,32}(?:token|signature|credential|api_?key|password|sig)=", r"[^&\s'\"]+"),
    (r"\b(?:slack|discord|tgram|gotifys?|ntfys?|pover|pbul|mmosts?|workflows?)://", r"[^\s'\"]+"),
    (r"hooks\.slack\.com/services/|discord(?:app)?\.com/api/webhooks/", r"[^\s'\"]+"),
    (r"""authorization['"]?[:=] ?['"]?(?:(?:bearer|basic|token) )?""", r"[^\s'\",;]{6,}"),
    (r"\bbearer ", r"[\w.~+/=-]{16,}"),
    (rf"(?<![\w-])x-[\w-]{{0,32}}?{_NAME}: ?", r"[^\s'\",;]+"),  # a header such as X-Api-Key
    # An option of a command, also in a printed list of its words.
    (rf"""(?<![\w-])--[\w.-]{{0,64}}?{_NAME}(?:=|(?: +|['"], ?)(?!['"]?-))['"]?""", rf"{_QUOTED}|[^\s'\"]+"),
    (r"\bcurl [^\n]{0,256}?(?<= )(?:-u|--user) ['\"]?[^\s:]{0,256}:", r"[^\s'\"]+"),
    (rf"""{_NAME}(?:=['"]?|['"]: ?['"])""", rf"{_QUOTED}|[^\s'\",;&)]{{6,}}"),
    (r"\b", r"hf_[a-z0-9]{30,}"),
)
# Every place above has one of these. Most text has none, and is spared the slower search.
_SIGNS = "://|token|key|pass|secret|sig|credential|authorization|bearer|apprise|hooks[./]|curl |hf_"


def is_secret_name(name: str) -> bool:
    """Whether a param, an option or a variable of this name holds a secret, as `api_key` does."""
    return re.search(rf"(?i){_NAME}$", name.replace(" ", "_")) is not None


def redact(text: str) -> str:
    """`text` with credentials masked: those in URLs, commands, headers and the environment."""
    if len(text) < _SHORTEST_SECRET:
        return text
    for name, value in os.environ.items():
        for secret in re.split(r"[\s,]+", value) if name == "APPRISE_URLS" else [value]:
            if len(secret) >= _SHORTEST_SECRET and secret in text and is_secret_name(name):
                text = text.replace(secret, MASK)
    for before, secret in _PLACES if re.search(_SIGNS, text.lower()) else ():
        text = re.sub(rf"(?i)({before})(?:{secret})", rf"\1{MASK}", text)
    return text
