"""What `ap.tokens` makes of each kind of file, and of the ways to name it."""

import gzip
import io
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from stores import ALL, on
from token_files import documents, flat, lists, llm_c, megatron, npy, put, raw, windows

import asyncpipe as ap

DOCUMENTS = documents(40)
TOKENS = flat(DOCUMENTS)
PAIR = megatron(DOCUMENTS)
BIN, IDX = PAIR.values()
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64 + b"\nsize 123\n"


def test_the_public_sample(samples):
    prefix = samples / "tokens" / "ag_news_prompt_targets_document"
    found = ap.testing.check_pipeline(ap.tokens(prefix))
    assert (len(found), sum(map(len, found)), found[0].tolist()) == (100, 244, [126148, 2])
    stored = np.fromfile(prefix.with_suffix(".bin"), "<i4").tolist()
    assert flat(lists(found)) == stored
    assert lists(ap.tokens(samples / "tokens", length=10)) == windows(stored, 10)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "int32", "int64", "uint16"])
def test_each_of_megatrons_integer_dtypes_comes_out_as_int64(tmp_path, dtype):
    expected = [*DOCUMENTS, [np.iinfo(dtype).min, np.iinfo(dtype).max]]
    put(tmp_path, megatron(expected, dtype))
    for pipe, wanted in [
        (ap.tokens(tmp_path), expected),
        (ap.tokens(tmp_path, length=2, stride=1, dtype=dtype), windows(flat(expected), 2, 1)),
    ]:
        found = list(pipe)
        assert lists(found) == wanted
        assert all(a.dtype == np.int64 and a.flags.writeable and a.flags.owndata for a in found)


@pytest.mark.parametrize(
    "names",
    ["a", "a.bin", "a.idx", "", "*", "*.bin", "*.idx", "a.{bin,idx}", ["a.idx", "a", "*", "a.bin"]],
)
@on("local", "http")
def test_a_pair_counts_once_however_it_is_named(store, names):
    store.put(**PAIR)
    urls = [f"{store.root}/{name}" for name in ([names] if isinstance(names, str) else names)]
    assert lists(ap.tokens(urls, storage=store.storage())) == DOCUMENTS


@on(*ALL, quick=["memory", "moto-obstore"])
def test_every_store(store):
    more = documents(9, seed=1)
    store.put(**PAIR, **megatron([], name="b"), **megatron(more, "int32", name="c.v1"))
    store.put(**{"other/0.bin": raw(TOKENS), "other/README.md": b"Tokens."})

    def read(name, **options):
        return lists(ap.tokens(f"{store.root}/{name}", storage=store.storage(), **options))

    assert read("*.bin") == DOCUMENTS + more
    assert read("{a,b,c.v1}", length=7) == windows(TOKENS + flat(more), 7)
    assert read("other/", length=7, dtype="uint16") == windows(TOKENS, 7)


@pytest.mark.parametrize("name", ["a", "a.BIN", "a.Idx", "", "*.BIN"])
def test_the_case_of_an_extension_does_not_matter(tmp_path, name):
    put(tmp_path, {"a.BIN": BIN, "a.Idx": IDX})
    assert lists(ap.tokens(tmp_path / name)) == DOCUMENTS


def test_a_list_keeps_its_order_and_may_mix_formats(tmp_path):
    files = {"b.bin": llm_c([70_000, 1], "uint32"), "c.NPY": npy([2, 3]), "d.tok": raw([4, 5, 6])}
    put(tmp_path, PAIR | files)
    pipe = ap.tokens([tmp_path / name for name in ("c.NPY", "a", "b.bin")], length=5)
    assert lists(pipe) == windows([2, 3, *TOKENS, 70_000, 1], 5)
    assert lists(ap.tokens(tmp_path / "d.tok", length=3, dtype=torch.uint16)) == [[4, 5, 6]]


@pytest.mark.parametrize(
    ("boundaries", "expected"),
    [
        ([0, 2, 2, 4], [[1, 2, 3], [], [4, 5, 6]]),
        ([0, 1], [[1], [2, 3, 4, 5, 6]]),  # The writer did not end the last document.
        ([0], [[1], [2, 3], [4], [5, 6]]),
        ([], [[1], [2, 3], [4], [5, 6]]),
    ],
)
@pytest.mark.parametrize("modes", [b"", bytes(4)])
def test_a_document_is_the_sequences_between_two_boundaries(tmp_path, boundaries, expected, modes):
    pair = megatron([[1], [2, 3], [4], [5, 6]], boundaries=boundaries)
    put(tmp_path, pair | {"a.idx": pair["a.idx"] + modes})
    assert lists(ap.tokens(tmp_path)) == expected
    positions = ap.tokens(tmp_path, length=6, boundaries=True)[0]["position_ids"]
    assert positions.tolist() == flat(range(len(each)) for each in expected)


@pytest.mark.parametrize(
    ("name", "data", "dtype"),
    [
        ("a.bin", llm_c(TOKENS), None),
        ("a.bin", llm_c(TOKENS, "uint32"), "uint32"),
        ("a.npy", npy(np.array(TOKENS, "u8")), None),
        ("a.npy", npy(np.array(TOKENS, ">u2")), "uint16"),
        ("a.npy", npy(np.array(TOKENS, "i4"), version=(3, 0)), None),
        ("a.npy", raw(TOKENS, "uint32"), np.uint32),  # As OLMo's are.
        ("a.bin", raw(TOKENS, ">i4"), ">i4"),
        ("a.bin", raw(TOKENS), "uint16"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
@on("local", "memory")
def test_files_without_documents(store, name, data, dtype):
    store.put(**{name: data})
    url = f"{store.root}/{name}"
    assert lists(ap.tokens(url, length=9, dtype=dtype)) == windows(TOKENS, 9)
    with pytest.raises(ap.FormatError, match=rf"{name} is .* Give length= for windows, or eos="):
        list(ap.tokens(url, dtype=dtype))
    with pytest.raises(ap.FormatError, match=r"where documents end\. Give eos="):
        list(ap.tokens(url, length=9, boundaries=True, dtype=dtype))


def test_the_rows_of_an_array_are_documents(tmp_path):
    rows = np.arange(12).reshape(4, 3)
    put(tmp_path, {"a.npy": npy(rows[:1]), "b.npy": npy(rows[1:])})
    assert lists(ap.tokens(tmp_path)) == rows.tolist()
    found = ap.tokens(tmp_path, length=5, boundaries=True)
    assert [row["segment_ids"].tolist() for row in found] == [[1, 1, 1, 2, 2], [1, 2, 2, 2, 3]]


def test_text_is_tokens_for_a_model_of_bytes(tmp_path):
    path = put(tmp_path, {"book.txt": b"It was a dark night."}) / "book.txt"
    assert bytes(ap.tokens(path, length=6, dtype="uint8")[0].tolist()) == b"It was"
    with pytest.raises(ap.FormatError, match="It is text"):
        list(ap.tokens(path, length=6, dtype="uint16"))


def saved_by_torch():
    torch.save(torch.ones(3), file := io.BytesIO())
    return file.getvalue()


REFUSED = {
    "no header, and no .idx.*dtype=": ({"a.bin": BIN}, None),
    "not a whole number of uint16": ({"a.bin": BIN + b"\0"}, "uint16"),
    "is empty": ({"a.bin": b""}, "uint16"),
    "says uint16, but dtype= says int64": (PAIR, "int64"),
    "says uint16, but dtype= says int16": ({"a.bin": llm_c(TOKENS)}, "int16"),
    "says int32, but dtype= says uint8": ({"a.npy": npy(np.ones(9, "i4"))}, "uint8"),
    "holds float32": (megatron(DOCUMENTS, "float32"), None),
    "holds float64": ({"a.npy": npy(np.ones(9))}, None),
    "holds bool": ({"a.npy": npy(np.ones(9, bool))}, None),
    "holds object": ({"a.npy": npy(np.array([[1], None], object))}, None),
    "does not fit in int64": ({"a.npy": npy(np.full(9, 2**63, "u8"))}, None),
    "Fortran order": ({"a.npy": npy(np.ones((3, 3), int, order="F"))}, None),
    r"shape \(2, 2, 2\)": ({"a.npy": npy(np.ones((2, 2, 2), int))}, None),
    "header is not that of an array": ({"a.npy": npy(TOKENS)[:40]}, None),
    "promises 3 tokens in 152 bytes, but it has 151": ({"a.npy": npy([1, 2, 3])[:-1]}, None),
    "promises 3 tokens in 1,030 bytes": ({"a.bin": llm_c([1, 2, 3]) + bytes(2)}, None),
    "ends within llm.c's header": ({"a.bin": llm_c(TOKENS)[:100]}, "uint16"),
    "a model, a tokenizer": ({"a.bin": raw([20240326, 3] + [0] * 300, "i4")}, "uint16"),
    "a.bin: It has .* its .idx describes": (PAIR | {"a.bin": BIN[:-2]}, "uint16"),
    "do not belong together": (PAIR | {"a.idx": megatron(documents(9))["a.idx"]}, None),
    "a.idx: Its header promises": (PAIR | {"a.idx": IDX[:-8]}, None),
    "a.idx: It ends within its header": (PAIR | {"a.idx": b""}, "uint16"),
    "not Megatron's index.*swap": ({"a.bin": IDX, "a.idx": BIN}, None),
    "It is a Megatron .idx": ({"a.bin": IDX}, "uint16"),
    "old lazy or cached": (PAIR | {"a.idx": b"TNTIDX\0\0" + bytes(99)}, None),
    "dtype code 9": (PAIR | {"a.idx": IDX[:17] + b"\x09" + IDX[18:]}, None),
    "do not follow each other": (megatron([[1], [2], [3]], pointers=[2, 0, 4]), None),
    "documents span sequences 0 to 7": (megatron([[1], [2]], boundaries=[0, 7]), None),
    "a.idx has no .bin": ({"a.idx": IDX}, None),
    "a.bin: It is a Git LFS pointer": (PAIR | {"a.bin": POINTER}, None),
    "a.idx: It is a Git LFS pointer": ({"a.bin": POINTER, "a.idx": POINTER}, None),
    "git lfs pull": ({"a.bin": POINTER}, "uint8"),
    "It is compressed": ({"a.bin": gzip.compress(BIN)}, "uint8"),
    r"b.bin.gz is compressed": (PAIR | {"b.bin.gz": gzip.compress(BIN)}, None),
    "It is a pickle": ({"a.bin": pickle.dumps(TOKENS)}, "uint8"),
    "It is a zip": ({"a.bin": saved_by_torch()}, "uint8"),
    "It is text": ({"a.bin": "Où sont les neiges d'antan?\n".encode() * 400}, "uint16"),
    "has no .bin or .npy": ({"README": b"Soon."}, "uint16"),
    "a.bin is a Megatron pair but .*b.bin is a raw": (PAIR | {"b.bin": BIN}, "uint16"),
    "a.bin is a Megatron pair but .*b.npy is a NumPy": (PAIR | {"b.npy": npy(TOKENS)}, None),
    "By its name, .*tokenizer.bin": ({"a.bin": BIN, "tokenizer.bin": BIN}, "uint16"),
    "of uint16 but .*b.npy is a NumPy array of int64": (
        {"a.npy": npy(np.uint16([1])), "b.npy": npy(np.int64([1]))},
        None,
    ),
    "By its name, .*labels_mask_0.npy": ({"ids_0.npy": BIN, "labels_mask_0.npy": BIN}, "uint16"),
    "it holds -15280, which is no token": ({"a.bin": raw([5, 50256])}, "int16"),
    "fairseq's format": (PAIR | {"a.idx": IDX[:26] + IDX[34 : 34 + 12 * len(DOCUMENTS)]}, None),
    "would share one .idx": (PAIR | {"a.BIN": BIN}, None),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_refused(tmp_path, message):
    files, dtype = REFUSED[message]
    if len(list(put(tmp_path, files).iterdir())) < len(files):
        pytest.skip("this file system ignores case")
    with pytest.raises(ap.FormatError, match=message) as raised:
        list(ap.tokens(tmp_path, length=2, dtype=dtype))
    assert str(tmp_path) in str(raised.value)
    assert raised.value.stage == "tokens"


def test_pointers_that_jump_in_the_middle_of_a_long_index_are_refused_when_met(tmp_path):
    pointers = list(range(0, 6000, 2))
    pointers[1500:1502] = pointers[1501], pointers[1500]
    put(tmp_path, megatron([[n] for n in range(3000)], pointers=pointers))
    assert ap.tokens(tmp_path)[7].tolist() == [7]
    for pipe in (ap.tokens(tmp_path), ap.tokens(tmp_path, length=100, boundaries=True)):
        with pytest.raises(ap.FormatError, match=r"a\.idx: Its sequences do not follow"):
            list(pipe)


@pytest.mark.parametrize("pattern", ["", "*"])
def test_what_else_lies_in_a_folder_is_left_out(tmp_path, pattern):
    others = {"README.md": b"x", "meta.pkl": b"x", "tokenizer.json": b"{}", ".b.bin": BIN}
    others |= {"a.bin.gz": gzip.compress(BIN), "a_train_indexmap_5ns_doc_idx.npy": npy([1])}
    put(tmp_path, PAIR | others)
    put(tmp_path / "a" / "cache", {"0f-GPTDataset-train-shuffle_index.npy": npy([1])})
    assert lists(ap.tokens(tmp_path / pattern)) == DOCUMENTS
    assert lists(ap.tokens(tmp_path / "a")) == DOCUMENTS


def test_a_glob_may_name_another_ending(tmp_path):
    put(tmp_path, {"0.tok": raw([1, 2]), "1.tok": raw([3, 4]), "meta.pkl": b"xy"})
    assert lists(ap.tokens(tmp_path / "*.tok", length=4, dtype="uint16")) == [[1, 2, 3, 4]]
    with pytest.raises(ap.FormatError, match="name it in a glob"):
        list(ap.tokens(tmp_path / "*", length=4, dtype="uint16"))


@pytest.mark.parametrize("held_out", ["val.bin", "web_test_000.bin", "validation/web.bin"])
def test_held_out_files_are_not_read_with_others_unless_named(tmp_path, held_out):
    (tmp_path / "validation").mkdir()
    put(tmp_path, {"pretrain.bin": raw([1, 2]), held_out: raw([3, 4])})
    read = partial(ap.tokens, length=2, dtype="uint16")
    assert lists(read(tmp_path / "*train*")) == [[1, 2]]
    assert lists(read([tmp_path / "*train*", tmp_path / f"{held_out}*"])) == [[1, 2], [3, 4]]
    with pytest.raises(ap.FormatError, match=f"{held_out} among other files"):
        list(read(tmp_path))


def test_files_come_by_their_numbers_and_as_often_as_they_are_named(tmp_path):
    put(tmp_path, {f"s_{n}.bin": raw([n]) for n in range(12)})
    named = [tmp_path, tmp_path / "s_3.bin", tmp_path / "s_3.bin"]
    assert flat(lists(ap.tokens(named, length=1, dtype="uint16"))) == [*range(12), 3]


def test_tokens_that_begin_as_a_pickle_does(tmp_path):
    put(tmp_path, {"a.bin": raw([640, 3421, 7])})
    assert lists(ap.tokens(tmp_path, length=3, dtype="uint16")) == [[640, 3421, 7]]


def test_a_raw_file_behind_a_signed_link(server):
    url = f"{server.put('a.bin', raw([1, 2]))}?Signature=secret"
    server.fault = lambda request: None if "a.bin" in request.path else 403
    assert lists(ap.tokens(url, length=2, dtype="uint16")) == [[1, 2]]


def test_a_mark_that_the_files_cannot_hold(tmp_path):
    with pytest.raises(ap.FormatError, match="eos=128001 can't occur in files of uint16"):
        list(
            ap.tokens(
                put(tmp_path, {"a.bin": llm_c([1, 2])}), length=2, boundaries=True, eos=128001
            )
        )


def test_overlapping_windows_are_not_split(tmp_path):
    windows, parts = partial(ap.tokens, put(tmp_path, PAIR), length=8), {"a": 0.5, "b": 0.5}
    assert len(windows(stride=7).split(parts)) == 2
    with pytest.raises(ValueError, match=r"would share tokens.*skip\(n \+ 2\)"):
        windows(stride=6).map(len).split(parts)


def test_a_state_refuses_other_boundaries(tmp_path):
    with ap.tokens(put(tmp_path, megatron([[1, 2, 3], [4]]))).loader() as loader:
        next(iter(loader))
        state = loader.state_dict()
    with ap.tokens(put(tmp_path, megatron([[1], [2, 3, 4]]))).loader() as loader:
        loader.load_state_dict(state)
        with pytest.raises(ap.StateError):
            list(loader)


def test_the_inputs_of_a_mix_start_with_few_requests(server):
    urls = [server.put(f"{n}.bin", raw([n] * 80_000)) for n in range(6)]
    blend = ap.mix([ap.tokens(url, length=4, dtype="uint16").shuffle() for url in urls])
    assert len(list(blend.take(12))) == 12
    assert len(server.requests) < 6 * 120


@pytest.mark.parametrize(
    ("name", "message"),
    [("b", "no pair .*b.bin"), ("b.bin", "Could not read .*b.bin"), ("b*", "No files match")],
)
def test_a_name_that_is_not_there(tmp_path, name, message):
    with pytest.raises(ap.StorageError, match=message):
        list(ap.tokens(put(tmp_path, PAIR) / name))


@pytest.mark.parametrize("status", [403, 503])
def test_a_store_that_does_not_answer_for_the_idx_does_not_make_the_bin_raw(server, status):
    url = server.put("a.bin", BIN)
    server.statuses["/a.idx"] = status
    with pytest.raises(ap.StorageError, match=f"Could not tell whether .*{status}"):
        list(ap.tokens(url, length=2, dtype="uint8", storage=ap.Storage(retries=0)))


def test_a_pair_of_signed_links(server):
    urls = [f"{server.put(name, data)}?Signature=secret-{name}" for name, data in PAIR.items()]
    server.fault = lambda request: None if request.path[1:6] == request.path[-5:] else 403
    assert lists(ap.tokens(urls)) == DOCUMENTS
    with pytest.raises(ap.StorageError, match="list both") as raised:
        list(ap.tokens(urls[0]))
    assert "secret" not in str(raised.value)


def test_a_server_without_ranges(server):
    server.honours_ranges = False
    with pytest.raises(ap.FormatError, match=r"a\.bin: .*download\(\)"):
        list(ap.tokens(server.put("a.bin", llm_c(TOKENS)), length=2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 0}, "length must be at least 1"),
        ({"length": 2, "stride": 1.5}, "stride must be an integer"),
        ({"stride": 2}, "give length="),
        ({"boundaries": True}, "give length="),
        ({"dtype": "float32"}, "Tokens are integers"),
        ({"dtype": "u16s"}, "dtype must be one such as"),
        ({"eos": "</s>"}, "eos must be an integer"),
        ({"eos": 0, "bos": 1}, "not both"),
        ({"eos": 0, "length": 2}, "Add boundaries=True"),
        ({"storage": {}}, "ap.Storage"),
    ],
)
def test_wrong_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ap.tokens("a.bin", **options)
