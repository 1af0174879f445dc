"""Keeps credentials out of params, logs and errors."""

import os
import re

MASK = "***"

# Only whole trailing words count, so `tokenizer`, `max_tokens` and `eos_token` are not secrets.
_SECRET_NAME = (
    r"(?:^|_)(?:api_?key|password|passwd|passphrase|secret|credentials?|authorization"
    r"|(?:secret|access|private)_key|(?:hf|hub|api|auth|access|bearer|refresh|session|github|tracking)_token)$"
    r"|^token$"
)
_URL_PASSWORD = r"(://[^/\s:@]{0,256}:)[^/\s]{1,1024}@"
_URL_SIGNATURE = r"(?i)([?&][\w-]{0,32}(?:token|signature|credential|api_?key|password|sig)=)[^&\s'\"]+"
_HUB_TOKEN = r"\bhf_[A-Za-z0-9]{30,}"
# A shorter value would mask ordinary words and numbers.
_SHORTEST_SECRET = 8


def is_secret_name(name: str) -> bool:
    last = re.split(r"[/.]", name)[-1]
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-\s]", "_", last).lower()
    return re.search(_SECRET_NAME, words) is not None


def redact(text: str) -> str:
    """`text` with credentials masked: those in URLs, Hub tokens, and secrets from the environment."""
    if len(text) < _SHORTEST_SECRET:
        return text
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and value in text and is_secret_name(name):
            text = text.replace(value, MASK)
    text = re.sub(_URL_PASSWORD, rf"\1{MASK}@", text)
    text = re.sub(_URL_SIGNATURE, rf"\1{MASK}", text)
    return re.sub(_HUB_TOKEN, MASK, text)
