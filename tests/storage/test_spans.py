"""The gather copies exactly the bytes that were asked for, and refuses any range outside its memory."""

import ctypes
import gc
import mmap
import pickle
import sys
import threading
import time
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_latents.storage.memory import even
from lightning_latents.storage.memory.maps import libc
from lightning_latents.storage.memory.spans import Spans, out_of_range

CONTENT = np.random.default_rng(0).bytes(100_000)
INT64 = st.integers(-(2**63), 2**63 - 1) | st.integers(-3, 12)


@st.composite
def ranges(draw, largest):
    sizes = draw(st.lists(st.integers(0, largest), max_size=20))
    offsets = [draw(st.integers(0, len(CONTENT) - size)) for size in sizes]
    return np.array(offsets, np.int64), np.array(sizes, np.int64)


@given(st.sampled_from([0, 1, 2, 4, 7, 8, 16, 4097]), st.lists(st.integers(0, 90_000), max_size=20), st.booleans())
def test_rows_are_copied_from_any_alignment(size, offsets, into_given):
    out = np.zeros((len(offsets), size), np.uint8) if into_given else None
    copied = Spans.within(CONTENT, np.array(offsets, np.int64), size).gather(size, out)
    assert copied.shape == (len(offsets), size)
    assert [row.tobytes() for row in copied] == [CONTENT[at : at + size] for at in offsets]
    assert copied.flags.writeable and copied.flags.c_contiguous
    assert out is None or copied is out


@given(ranges(200) | ranges(40_000))
def test_uneven_spans_are_copied_whole_and_end_to_end(case):
    offsets, sizes = case
    spans = Spans.within(CONTENT, offsets, sizes)
    expected = [CONTENT[at : at + size] for at, size in zip(offsets, sizes, strict=True)]
    copied = spans.concatenated()
    assert copied.tobytes() == b"".join(expected) and copied.flags.writeable
    middle = len(spans) // 2
    assert spans.uneven().copy(middle, len(spans)).tobytes() == b"".join(expected[middle:])
    assert spans.to_bytes() == expected
    assert spans.joined().tobytes() == b"".join(value + b"\0" for value in expected)


def test_uneven_spans_may_be_gigabytes_long_and_apart():
    memory = np.zeros(5 * 2**29, np.uint8)  # pages that are only read take no memory
    marks = [3, 2**30 + 1, 2**30 + 2, 2**30 + 3, 2**30 + 9]
    memory[marks] = [1, 2, 3, 4, 5]
    memory[-20:] = 6
    offsets = np.array([len(memory) - 20, 3, len(memory) - 1])
    spans = Spans.within(memory, offsets, np.array([20, 2**30 + 7, 1])).uneven()
    assert spans.copy(0, 1).tolist() == [6] * 20
    copied = spans.copy(1, 3)
    assert len(copied) == 2**30 + 8
    assert copied[[mark - 3 for mark in marks] + [-1]].tolist() == [1, 2, 3, 4, 5, 6]


def test_spans_beside_unreadable_pages_are_copied_without_touching_them():
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, 7 * page), np.uint8)
    inner = memory[page:-page]
    inner[:] = np.frombuffer(CONTENT, np.uint8)[: len(inner)] if len(inner) <= len(CONTENT) else 7
    for guard in (memory.ctypes.data, memory.ctypes.data + 6 * page):
        assert libc.mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(page), 0) == 0
    for sizes in (np.arange(130), np.arange(4 * page, 4 * page + 1100, 37)):
        for offsets in (np.zeros_like(sizes), len(inner) - sizes):
            expected = [inner[at : at + size].tobytes() for at, size in zip(offsets, sizes, strict=True)]
            spans = Spans.within(inner, offsets, sizes)
            assert spans.to_bytes() == expected
            assert spans.joined().tobytes() == b"".join(value + b"\0" for value in expected)


@pytest.mark.parametrize("size", [32_767, 32_768, 32_771, 2 * 32_771, 77 * 768 * 2, 3 * 2**20])  # 32,771 is prime
@pytest.mark.parametrize("step", [1, 2])
def test_long_rows_are_copied_whole_into_given_memory(size, step):
    content = np.random.default_rng(size).bytes(size + 9)
    offsets = np.array([9, 0, 5])
    out = np.zeros((3 * step, size), np.uint8)[::step]
    Spans.within(content, offsets, size).gather(size, out)
    assert [row.tobytes() for row in out] == [content[at : at + size] for at in offsets]


@pytest.mark.parametrize("size", [1, 8, 63, 40_000])
@pytest.mark.parametrize("stray", [0, 1])
@pytest.mark.parametrize("into_given", [False, True])
def test_many_rows_are_copied_whether_or_not_they_lie_whole_rows_apart(size, stray, into_given):
    rng = np.random.default_rng(size)
    content = rng.bytes(4 + 20 * size)
    offsets = 3 + size * rng.integers(20, size=600)
    offsets[300] += stray
    rows = Spans.within(content, offsets, size).rows(size)
    for which in (slice(None), slice(298, 302), slice(0)):
        copied = rows.copy(which, np.empty((len(offsets[which]), size), np.uint8) if into_given else None)
        assert [row.tobytes() for row in copied] == [content[at : at + size] for at in offsets[which]]


@pytest.mark.parametrize("into_given", [False, True])
def test_a_window_too_large_for_numpy_is_split(monkeypatch, into_given):
    monkeypatch.setattr(even, "_LARGEST_WINDOW", 5000)
    offsets = np.array([90_000, 3, 50_000, 3, 70])
    rows = Spans.within(CONTENT, offsets, 100).rows(100)
    for which in (slice(None), slice(1, 4), slice(3, 4), slice(0)):
        copied = rows.copy(which, np.empty((len(offsets[which]), 100), np.uint8) if into_given else None)
        assert [row.tobytes() for row in copied] == [CONTENT[at : at + 100] for at in offsets[which]]


@pytest.mark.parametrize(("count", "into_given"), [(8, False), (500, False), (501, False), (8, True)])
@pytest.mark.parametrize("are_whole_rows_apart", [False, True])
def test_other_threads_run_during_a_gather(count, into_given, are_whole_rows_apart):
    offsets = np.arange(count) % 2 * 40_001 if are_whole_rows_apart else np.arange(count) * 101
    rows = Spans.within(CONTENT, offsets, 40_001).rows(40_001)
    out = np.empty((count, 40_001), np.uint8) if into_given else None
    assert [row.tobytes() for row in rows.copy(slice(None), out)] == [CONTENT[at : at + 40_001] for at in offsets]

    go, ran, interval = threading.Lock(), [], sys.getswitchinterval()
    go.acquire()
    other = threading.Thread(target=lambda: ran.append(go.acquire()))
    sys.setswitchinterval(1000)  # so that the other thread runs only if this one lets go of the GIL
    try:
        other.start()
        go.release()
        deadline = time.monotonic() + 30
        while not ran and time.monotonic() < deadline:
            rows.copy(slice(None), out)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_merged_spans_keep_every_buffer_alive():
    first, second = np.arange(12, dtype=np.uint8).reshape(3, 4), np.full((1, 4), 99, np.uint8)
    watched = [weakref.ref(first.base), weakref.ref(second)]
    merged = Spans.merge(4, [(np.array([3, 0, 1]), Spans.of_rows(first)), (slice(2, 3), Spans.of_rows(second))])
    del first, second
    gc.collect(0)
    assert all(reference() is not None for reference in watched)
    assert merged[1:].narrow(1, 2).gather(2).tolist() == [[9, 10], [99, 99], [1, 2]]


@given(INT64, INT64, st.integers(0, 10) | st.integers(0, 2**63 - 1))
def test_the_range_check_cannot_be_passed_by_an_overflow(offset, size, limit):
    is_inside = offset >= 0 and size >= 0 and offset + size <= limit
    assert out_of_range(np.array([offset]), np.array([size]), np.array([limit])).tolist() == [not is_inside]


@pytest.mark.parametrize(("offset", "size"), [(-1, 2), (0, -1), (9, 2), (11, 0), (2**63 - 1, 2), (1, 2**63 - 1)])
def test_a_range_outside_its_buffer_or_span_is_refused(offset, size):
    with pytest.raises(IndexError):
        Spans.within(bytes(10), np.array([0, offset]), np.array([1, size]))
    with pytest.raises(IndexError):
        Spans.within(CONTENT, np.array([50]), 10).narrow(offset, size)


def test_no_more_than_a_span_holds_is_gathered():
    with pytest.raises(IndexError):
        Spans.of_values([b"long", b"abc"]).gather(4)


def test_addresses_cannot_travel_to_another_process():
    with pytest.raises(TypeError, match="another process"):
        pickle.dumps(Spans.of_values([b"a"]))
