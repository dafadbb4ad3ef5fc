"""Let one rank of a node send the requests that open a dataset, and give the answers to the others.

The first rank to arrive opens the dataset while it writes a file of the cache, so the others wait for it. The file
holds the store's answers. The others then open the dataset too, and ask the store only for what the file lacks.

Unlike the rest of the cache, these answers go out of date. So a rank takes them only if they were asked for after its
process started, and are recent. Another job gets another file. So does a process that opens the same URLs again, and
it takes only answers that were asked for after its previous opening ended.
"""

import base64
import json
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from lightning_latents.config import Join, Source
from lightning_latents.config.secrets import is_url
from lightning_latents.config.values import as_list
from lightning_latents.errors import LatentsError
from lightning_latents.storage.cache.cache import Cache
from lightning_latents.storage.cache.folder import file_name
from lightning_latents.storage.cache.owners import boot_id
from lightning_latents.storage.remote.connection.clients import store_variables
from lightning_latents.storage.remote.connection.retries import Forbidden

Result = TypeVar("Result")

_FOLDER = "openings"
_RANK_VARIABLES = ("LOCAL_RANK", "RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK")
_JOB_VARIABLES = ("SLURM_JOB_ID", "TORCHELASTIC_RUN_ID", "MASTER_PORT")
_FRESH_SECONDS = 60.0
_KEPT_SECONDS = 3600.0
# Opening may read whole shards or many headers to fill the cache, which the other ranks then have no need to repeat.
_LARGEST_SAMPLE = 16 * 2**20
_MOST_SAMPLED_BYTES = 64 * 2**20

_imported_at = time.time()
_ended_at: defaultdict[tuple[str, ...], list[float]] = defaultdict(list)  # this process's openings, by their URLs


class _Answers:
    """What the stores have said during one opening, in a form that JSON can hold."""

    def __init__(self, known: dict[str, Any], *, is_recording: bool) -> None:
        self.known = known
        self._is_recording = is_recording
        self._samples: deque[tuple[str, int]] = deque()
        self._sampled_bytes = 0
        self._counting = threading.Lock()

    def get(self, question: str, ask: Callable[[], Any]) -> Any:
        answer = self.known.get(question)
        if answer is None:
            try:
                answer = {"value": ask()}
            except Forbidden as error:  # an answer like any other, from a bucket that may not be listed
                answer = {"forbidden": str(error)}
            if self._is_recording:
                self.known[question] = answer
        if "forbidden" in answer:
            raise Forbidden(answer["forbidden"])
        return answer["value"]

    def count_sample(self, question: str, size: int) -> None:
        """Forget the oldest samples once there are too many. Those that every rank needs are read last."""
        if not self._is_recording:
            return
        with self._counting:
            self._samples.append((question, size))
            self._sampled_bytes += size
            while self._sampled_bytes > _MOST_SAMPLED_BYTES:
                oldest, its_size = self._samples.popleft()
                self._sampled_bytes -= its_size
                self.known.pop(oldest, None)


_answers: ContextVar[_Answers | None] = ContextVar("answers", default=None)


def shared_answer(question: str, ask: Callable[[], Any]) -> Any:
    """What `ask` gives, or gave to another rank. Its tuples may come back as lists."""
    answers = _answers.get()
    return ask() if answers is None else answers.get(question, ask)


def shared_bytes(question: str, size: int, read: Callable[[], bytes], *, is_index: bool) -> bytes:
    """As `shared_answer`, for about `size` bytes of a file. An index is shared whatever its size."""
    answers = _answers.get()
    if answers is None or (size > _LARGEST_SAMPLE and not is_index):
        return read()
    text = answers.get(question, lambda: base64.b64encode(read()).decode())
    if not is_index:
        answers.count_sample(question, size)
    return base64.b64decode(text)


def open_with_other_ranks(sources: Sequence[Source], open_: Callable[[], Result]) -> Result:
    """Call `open_`, which opens these sources and must not wait for other ranks."""
    remote = [source for source in sources if _urls(source)]
    is_rank = any(name in os.environ for name in _RANK_VARIABLES)
    if not remote or not is_rank:
        return open_()
    urls = tuple(url for source in remote for url in _urls(source))
    earlier = _ended_at[urls]
    job = [os.environ.get(name) for name in _JOB_VARIABLES]
    key = json.dumps([boot_id(), job, urls, len(earlier), sorted(store_variables())])
    # The quickest rank may open again before the others have ended their previous opening. They then share a second
    # file, which is begun after they have all waited for the first.
    keys = [key, f"{key} again"] if earlier else [key]
    not_before = max([_process_start(), *earlier])
    try:
        return _open_once(Cache.of(remote[0]), keys, not_before, open_)
    finally:
        earlier.append(time.time())


def _urls(source: Source) -> list[str]:
    joins = [join for join in as_list(source.join) if isinstance(join, Join)]
    paths = [*as_list(source.path), source.rows, source.exclude, source.skip_rows]
    for join in joins:
        paths += as_list(join.path)
    return [path for path in paths if isinstance(path, str) and is_url(path)]


def _open_once(cache: Cache, keys: Sequence[str], not_before: float, open_: Callable[[], Result]) -> Result:
    own_opening: Future[Result] = Future()

    def write(stream: BinaryIO) -> None:
        if own_opening.done():
            return  # the first write failed. An empty file leaves the others to ask for themselves
        _remove_old_files(cache.path / _FOLDER)
        began = time.time()
        answers = _Answers({}, is_recording=True)
        try:
            own_opening.set_result(_open_with(answers, open_))
        except Exception as error:
            own_opening.set_exception(error)  # and it shares nothing, since the data may be mended at any moment
            return
        stream.write(json.dumps([began, time.time()]).encode() + b"\n")
        stream.write(json.dumps(answers.known).encode())

    known: dict[str, Any] = {}
    for key in keys:
        path = cache.path / _FOLDER / file_name(key)
        # Sharing only saves requests, so a cache that cannot be written is no error here.
        with suppress(OSError, ValueError, LatentsError):
            with suppress(FileNotFoundError), path.open("rb") as stream:
                if not _is_fresh(stream.readline(), not_before):
                    path.unlink()
            cache.entry(_FOLDER, key, write)
            with path.open("rb") as stream:
                if not own_opening.done() and _is_fresh(stream.readline(), not_before):
                    known = json.load(stream)
                    break
        if own_opening.done():
            return own_opening.result()
    return _open_with(_Answers(known, is_recording=False), open_)


def _open_with(answers: _Answers, open_: Callable[[], Result]) -> Result:
    token = _answers.set(answers)
    try:
        return open_()
    finally:
        _answers.reset(token)


def _is_fresh(first_line: bytes, not_before: float) -> bool:
    try:
        began, ended = json.loads(first_line)
    except ValueError:
        return False
    return bool(began >= not_before and time.time() - ended <= _FRESH_SECONDS)


def _process_start() -> float:
    """Ranks start together, but may finish their imports many seconds apart."""
    try:
        fields_after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return _imported_at
    seconds_after_boot = (int(fields_after_name[19]) + 1) / os.sysconf("SC_CLK_TCK")  # rounded up
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + seconds_after_boot


def _remove_old_files(folder: Path) -> None:
    for path in folder.glob("[0-9a-f]*"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _KEPT_SECONDS:
                path.unlink()
