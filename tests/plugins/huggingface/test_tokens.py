"""Flat files of token ids."""

import gzip
import io
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.streams.data import parquet_bytes, read, rows_of
from trainhooks import ConfigError, Hooks, StateError
from trainhooks.plugins.huggingface._formats import tokens
from trainhooks.streams import mix

IDS = np.arange(1, 5001)


def npy(array):
    sink = io.BytesIO()
    np.save(sink, array)
    return sink.getvalue()


def packed(stream, **options):
    return [row["input_ids"] for row in rows_of(stream.pack(**options))]


LLM_C_HEADER = np.pad([20240520, 1, len(IDS)], (0, 253)).astype("<i4").tobytes()


@pytest.mark.parametrize(
    ("name", "content", "dtype"),
    [
        ("a.bin", IDS.astype("uint16").tobytes(), "uint16"),
        ("a.bin", IDS.astype("int32").tobytes(), np.int32),
        ("a.bin", LLM_C_HEADER + IDS.astype("uint16").tobytes(), "uint16"),
        ("a.npy", IDS.astype("uint32").tobytes(), "uint32"),
        ("a.npy", npy(IDS), None),
        ("a.npy", npy(IDS.astype(">u2")), None),
    ],
    ids=["nanoGPT", "Megatron", "llm.c", "OLMo", "NumPy", "big-endian"],
)
def test_the_ids_of_each_kind_of_file(write, web, name, content, dtype):
    folder = write({name: content, "a.idx": "an index", "meta.json": "{}"})
    for source in (folder, f"{web}/{name}"):
        stream = read(source, format="tokens", dtype=dtype, batch_size=1)
        assert len(stream) == 3
        assert [token for row in rows_of(stream) for token in row["input_ids"]] == IDS.tolist()


@pytest.mark.parametrize(
    ("name", "content", "dtype", "message"),
    [
        ("a.bin", bytes(8), None, "Pass dtype="),
        ("a.bin", bytes(6), "uint32", "6 bytes .* does not fit"),
        ("a.bin", IDS.astype("uint16").tobytes(), "uint32", "no vocabulary"),
        ("a.bin", IDS.astype("uint32").tobytes(), "uint16", "no vocabulary"),
        ("a.bin", np.uint16([50256]).tobytes(), "int16", "no vocabulary"),
        ("a.bin", LLM_C_HEADER + IDS.astype("uint32").tobytes(), "uint16", "does not fit 5000"),
        ("a.bin.gz", gzip.compress(bytes(8)), "uint16", "compressed"),
        ("a.npy", npy(IDS)[:-8], None, "cut short"),
        ("a.npy", npy(IDS), "uint16", "holds int64"),
        ("a.npy", npy(IDS / 2), None, "not a flat array of ids"),
        ("a.npy", npy(IDS.reshape(2, -1)), None, "not a flat array of ids"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_type_that_is_missing_or_does_not_fit_is_refused(write, name, content, dtype, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(write({name: content}) / name, format="tokens", dtype=dtype)


def test_dtype_is_for_ids_alone(write):
    with pytest.raises(ConfigError, match="types="):
        read(write({"a.csv": "a\n1\n"}), dtype={"a": "string"})


@settings(max_examples=60)
@given(
    files=st.lists(st.lists(st.integers(0, 3), max_size=30), min_size=1, max_size=2).filter(any),
    table_tokens=st.integers(1, 12),
    most_pieces=st.integers(1, 8),
)
def test_documents_pack_as_they_do_from_parquet(tmp_path_factory, files, table_tokens, most_pieces):
    folder = tmp_path_factory.mktemp("tokens")
    documents = []
    for number, ids in enumerate(files):
        (folder / f"{number}.bin").write_bytes(bytes(ids))
        documents += map(list, bytes(ids).removesuffix(b"\0").split(b"\0") if ids else [])
    table = pa.table({"input_ids": pa.array(documents, pa.list_(pa.int32()))})
    (folder / "a.parquet").write_bytes(parquet_bytes(table))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokens, "TABLE_TOKENS", table_tokens)
        patch.setattr(tokens, "MOST_PIECES", most_pieces)
        ours = rows_of(read(folder, format="tokens", dtype="uint8").pack(length=3, eos=0))
    assert ours == rows_of(read(folder / "a.parquet").pack(length=3, eos=0, column="input_ids"))


def test_a_long_document_stays_whole_and_an_id_that_ends_none_is_refused(write, monkeypatch):
    monkeypatch.setattr(tokens, "TABLE_TOKENS", 512)
    folder = write({"a.npy": npy(np.concatenate([IDS, IDS, [0]]))})
    (row,) = rows_of(read(folder, format="tokens").pack(length=10_001, eos=0))
    assert row["position_ids"] == list(range(10_001))
    monkeypatch.setattr(tokens, "MAX_DOCUMENT_TOKENS", 1000)
    with pytest.raises(ValueError, match=r"no id 9999 .*eos=False"):
        packed(read(folder, format="tokens"), length=8, eos=9999)


def test_without_eos_a_shuffled_row_is_one_stretch_of_the_file(write):
    rows = packed(read(write({"a.npy": npy(IDS)}), format="tokens", shuffle=True), length=100, eos=False)
    assert rows != sorted(rows) == IDS.reshape(-1, 100).tolist()


@pytest.mark.parametrize("eos", [0, False])
def test_a_mix_resumes_exactly_on_other_ranks(write, monkeypatch, eos):
    monkeypatch.setattr(tokens, "TABLE_TOKENS", 64)
    folder = write(
        {
            f"{name}.bin": np.uint16((IDS + shift) * (IDS % 7 > 0)).tobytes()
            for name, shift in [("a", 0), ("b", 5000)]
        }
    )

    def train(rank, ranks, steps, state=None, dtype="uint16"):
        hooks = Hooks(["huggingface"])
        options = {"format": "tokens", "dtype": dtype, "shuffle": True}
        sources = [hooks.read_dataset(folder / f"{name}.bin", name=name, **options) for name in "ab"]
        batches = mix(sources).pack(length=16, eos=eos).to_torch(batch_size=4 // ranks, virtual_ranks=2)
        if state:
            hooks.load_state_dict(state)
        with hooks.loop(rank=rank, world_size=ranks) as loop:
            rows = [batch["input_ids"].tolist() for batch in loop.iterations(islice(batches, steps))]
            return rows, hooks.state_dict()

    whole, _ = train(0, 1, 12)
    _, state = train(0, 1, 5)
    first, second = (train(rank, 2, 7, state)[0] for rank in range(2))
    assert [sorted(one + other) for one, other in zip(first, second, strict=True)] == list(
        map(sorted, whole[5:])
    )
    seen = [token for batch in whole for row in batch for token in row if token]
    assert len(set(seen)) == len(seen)
    with pytest.raises(StateError):
        train(0, 1, 1, state, dtype="uint8")
