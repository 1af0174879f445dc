"""Keeps credentials out of params, logs and errors."""

import os
import re

MASK = "***"

_SERVICES = (
    "anthropic|aws|azure|clearml|comet|databricks|discord|gcp|github|gitlab|hf|hub|huggingface|kaggle|mlflow"
    "|neptune|openai|slack|telegram|wandb"
)
# Only whole trailing words count, so `tokenizer`, `max_tokens` and `eos_token` are not secrets.
_SECRET_NAME = (
    r"(?:^|_)(?:apikey|password|passwd|passphrase|secret|credential|authorization"
    rf"|(?:{_SERVICES}|api|secret|access|private|auth)_(?:key|token)"
    r"|(?:bearer|refresh|session|tracking|bot)_token)s?$|^token$"
)
_ASSIGNMENT = r"""(?<![\w-])([\w-]{5,64})(=['"]?|['"]: ?['"])([^\s'",;&)]{6,})"""
_URL_PASSWORD = r"(://[^/\s:@]{0,256}:)[^/\s]{1,1024}@"
_URL_TOKEN = r"(https?://)[^/\s:@]{8,256}@"
_URL_SIGNATURE = r"(?i)([?&][\w-]{0,32}(?:token|signature|credential|api_?key|password|sig)=)[^&\s'\"]+"
_HUB_TOKEN = r"\bhf_[A-Za-z0-9]{30,}"
# A shorter value would mask ordinary words and numbers.
_SHORTEST_SECRET = 8


def is_secret_name(name: str) -> bool:
    last = re.split(r"[/.]", name)[-1]
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-\s]", "_", last).lower()
    return re.search(_SECRET_NAME, words) is not None


def redact(text: str) -> str:
    """`text` with credentials masked: in URLs, after a name like `password=`, or from the environment."""
    if len(text) < _SHORTEST_SECRET:
        return text
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and value in text and is_secret_name(name):
            text = text.replace(value, MASK)
    text = re.sub(_URL_PASSWORD, rf"\1{MASK}@", text)
    text = re.sub(_URL_TOKEN, rf"\1{MASK}@", text)
    text = re.sub(_ASSIGNMENT, _mask_assignment, text)
    text = re.sub(_URL_SIGNATURE, rf"\1{MASK}", text)
    return re.sub(_HUB_TOKEN, MASK, text)


def _mask_assignment(found: re.Match[str]) -> str:
    return f"{found[1]}{found[2]}{MASK}" if is_secret_name(found[1]) else found[0]
