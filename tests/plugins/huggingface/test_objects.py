"""What makes a resume of a `datasets` object hold, and its `Json` feature."""

import datasets
import pytest

from trainhooks import Hooks, StateError

WORDS = datasets.Dataset.from_dict({"word": ["a", "b", "b", "a"]})


class Tokenizer:
    def __init__(self, *words):
        self.vocabulary = {word: number for number, word in enumerate(words)}

    def __call__(self, row):
        return {"id": self.vocabulary[row["word"]]}

    def encode(self, row):
        return self(row)


def mapped(function):
    return WORDS.to_iterable_dataset().map(function)


def in_a_comprehension(tokenizer):
    return mapped(lambda row: next(iter([tokenizer(one) for one in [row]])))


def in_a_dict(tokenizer):
    vocabulary = tokenizer.vocabulary
    return mapped(lambda row: {"id": vocabulary[row["word"]]})


def on_access(tokenizer):
    return WORDS.with_transform(lambda rows: {"id": [tokenizer.vocabulary[word] for word in rows["word"]]})


def train(dataset, state=None):
    """The ids that were trained on, and the state after the first."""
    hooks, ids, states = Hooks(["huggingface"]), [], []
    if state:
        hooks.load_state_dict(state)
    with hooks.loop() as loop:
        for batch in loop.iterations(hooks.read_dataset(dataset, batch_size=1).to_torch()):
            ids += batch["id"].tolist()
            states.append(hooks.state_dict())
    return ids, states[1]


def position(state):
    return state["plugins"]["huggingface"]["streams"]["default"]


@pytest.mark.parametrize(
    "make", [mapped, lambda tokenizer: mapped(tokenizer.encode), in_a_comprehension, in_a_dict, on_access]
)
def test_another_vocabulary_is_refused(make):
    ids, state = train(make(Tokenizer("a", "b")))
    assert train(make(Tokenizer("a", "b")), state)[0] == ids[2:] == [1, 0]
    with pytest.raises(StateError, match="not the same"):
        train(make(Tokenizer("b", "a")), state)


def test_bytecode_counts_only_under_the_python_that_compiled_it():
    _, state = train(mapped(lambda row: {"id": ord(row["word"]) + 1}))
    with pytest.raises(StateError, match="not the same"):
        train(mapped(lambda row: {"id": ord(row["word"]) - 1}), state)
    position(state)["code"] = ["0" * 32, "3.99"]
    assert train(mapped(lambda row: {"id": ord(row["word"]) + 1}), state)[0] == [99, 98]


@pytest.mark.parametrize("make", [mapped, on_access])
def test_a_position_with_one_hash_for_data_and_code_resumes(make):
    _, state = train(make(Tokenizer("a", "b")))
    position(state)["data"], _ = position(state).pop("code")
    assert train(make(Tokenizer("a", "b")), state)[0] == [1, 0]


@pytest.mark.parametrize(
    "form",
    [
        lambda same: same,
        datasets.Dataset.to_iterable_dataset,
        lambda one: one.to_iterable_dataset().filter(bool),
    ],
)
def test_a_json_feature_gives_values_at_any_depth(form):
    json = datasets.Json()
    features = datasets.Features({"meta": json, "calls": datasets.List(json), "turn": {"tool": json}})
    rows = [
        {"meta": {"a": 1}, "calls": [{"x": [1]}, {"y": "z"}], "turn": {"tool": [1, "two"]}},
        {"meta": None, "calls": [], "turn": {"tool": {"b": None}}},
    ]
    dataset = form(datasets.Dataset.from_list(rows, features=features))
    (batch,) = Hooks(["huggingface"]).read_dataset(dataset).to_torch(batch_size=2)
    assert batch == {name: [row[name] for row in rows] for name in features}
