"""GPT-2's tokenizer, which `python -m tests.support.gpt2` fetches first, since tests have no network."""

from pathlib import Path

FOLDER = Path(__file__).parents[2] / ".cache" / "gpt2"
FILES = ["config.json", "tokenizer.json", "tokenizer_config.json"]


def is_fetched():
    return all((FOLDER / name).exists() for name in FILES)


def gpt2_folder():
    assert is_fetched(), "fetch the tokenizer first: python -m tests.support.gpt2"
    return FOLDER


if __name__ == "__main__" and not is_fetched():
    from huggingface_hub import hf_hub_download

    for name in FILES:
        hf_hub_download("openai-community/gpt2", name, local_dir=FOLDER)
