"""Both writers and `pack` write to a bucket."""

import json
import random
import signal
import time
import uuid
from itertools import islice

import pytest
import torch

from lightning_latents import LatentDataset, LatentLoader, LatentsError, LatentWriter, Source
from lightning_latents.cli import main
from lightning_latents.formats.latents.manifest import MANIFEST
from tests.remote.proxy import UPLOAD_FAULTS
from tests.remote.servers import BUCKET
from tests.remote.support import heavy
from tests.support.data import flat, ids
from tests.support.ranks import launch, run_ranks
from tests.writing.corpus import precompute, precompute_with, skipped_in, stored, undisturbed
from tests.writing.rows import batch_of, expected_rows, read_rows, write_rows

NO_RETRIES = {"storage_options": {"retries": 0}}
SHORT_SILENCE = {"storage_options": {"timeout": 4}}


@pytest.fixture
def url():
    return f"s3://{BUCKET}/written/{uuid.uuid4().hex}"


def key_of(url, name=""):
    return f"{url.removeprefix(f's3://{BUCKET}/')}/{name}"


def names_in(server, url):
    objects = server.client.list_objects_v2(Bucket=BUCKET, Prefix=key_of(url)).get("Contents", [])
    return [entry["Key"].removeprefix(key_of(url)) for entry in objects]


def manifest_of(server, url):
    return json.load(server.client.get_object(Bucket=BUCKET, Key=key_of(url, MANIFEST))["Body"])


def assert_tidy(server, url):
    assert names_in(server, url) == [*(shard["file"] for shard in manifest_of(server, url)["shards"]), MANIFEST]


def is_upload(request, ending=""):
    return request.method == "PUT" and request.key.endswith(ending)


def test_a_dataset_is_written_grown_and_replaced_with_the_manifest_last(server, proxy, url):
    write_rows(url, 24)
    assert [request.key for request in proxy.requests if is_upload(request)][-1] == key_of(url, MANIFEST)
    running = LatentDataset(url)
    with pytest.raises(LatentsError, match="holds a finished dataset"):
        write_rows(url, 8)
    assert read_rows(write_rows(url, 32, append=True)) == expected_rows(range(32))
    assert running[:]["id"].tolist() == list(range(24))
    assert read_rows(write_rows(url, 3, overwrite=True)) == expected_rows(range(3))
    assert_tidy(server, url)


@pytest.mark.parametrize("shuffle", [True, "block"])
def test_a_pass_carries_on_after_an_append(url, shuffle):
    def opened():
        dataset = LatentDataset(Source(url, fields=["id"]))
        return LatentLoader(dataset, batch_size=1, shuffle=shuffle, on_data_change="continue")

    write_rows(url, 24)
    loader = opened()
    seen = ids(islice(loader, 9))
    state = loader.state_dict()
    planned = flat(ids(loader))

    write_rows(url, 32, append=True)
    loader = opened()
    loader.load_state_dict(state)
    rest = flat(ids(loader))
    assert rest[:15] == planned
    assert sorted(flat(seen) + rest) == list(range(32))


def test_a_folder_of_datasets_opens_as_one(url):
    write_rows(f"{url}/1", 3)
    write_rows(f"{url}/2", 2)
    assert read_rows(url) == expected_rows([0, 1, 2, 0, 1])


def test_a_second_writer_is_kept_out(url):
    with LatentWriter(url, **SHORT_SILENCE) as writer:
        with pytest.raises(LatentsError, match="Another writer is at work"):
            write_rows(url, 8, overwrite=True)
        writer.write(batch_of(range(4)))
    assert read_rows(url) == expected_rows(range(4))


def test_a_writer_that_has_lost_its_lock_stores_nothing(server, url):
    with pytest.raises(LatentsError, match="Another writer has taken over"), LatentWriter(url) as writer:
        writer.write(batch_of(range(4)))
        server.put(key_of(url, ".latents-lock"), b'{"owner": "another", "seconds": 30}')
    assert names_in(server, url) == [".latents-lock", "latents-unfinished.json"]


def test_of_two_writers_that_start_at_once_one_is_kept_out(server, proxy, url):
    def overtake(request):
        if is_upload(request, ".latents-lock"):
            server.put(request.key, b'{"owner": "another", "seconds": 30}')

    proxy.fault = overtake
    with pytest.raises(LatentsError, match="Another writer is at work"):
        write_rows(url, 8)


@pytest.mark.parametrize("ending", [".safetensors", ".safetensors.json", MANIFEST])
def test_nothing_of_a_failed_upload_opens_and_a_rerun_goes_on(server, proxy, url, ending):
    def cut_later_uploads(request):
        return "cut upload" if is_upload(request, ending) and "000000000000-" not in request.key else None

    proxy.fault = cut_later_uploads
    with pytest.raises(LatentsError, match="Cannot write s3://"):
        write_rows(url, 32, **NO_RETRIES)
    for path in (url, f"{url}/*.safetensors"):
        with pytest.raises(LatentsError, match="is unfinished"):
            LatentDataset(path)
    proxy.fault = lambda request: None
    with LatentWriter(url, resume=True) as writer:
        assert writer.rows == (32 if ending == MANIFEST else 16)
        writer.write(batch_of(range(writer.rows, 40)))
    assert read_rows(url) == expected_rows(range(40))
    assert_tidy(server, url)


def test_pack_goes_on_after_a_failure_unless_the_source_is_another(server, proxy, url, tmp_path):
    def pack(*more):
        proxy.requests.clear()
        code = main(["pack", str(tmp_path / "in"), url, "--shard-size", "500", *more])
        return code, any(is_upload(request) and "/000000000000-" in request.key for request in proxy.requests)

    write_rows(tmp_path / "in", 20)
    proxy.fault = lambda request: "403" if is_upload(request, MANIFEST) else None
    assert pack("--where", "id > 0") == pack() == (2, True)
    proxy.fault = lambda request: None
    assert pack() == (0, False)
    assert read_rows(url) == expected_rows(range(20))
    assert main(["pack", url, url, "--overwrite"]) == main(["pack", url, f"{url}/inside"]) == 2
    assert_tidy(server, url)


@pytest.mark.parametrize("bucketed", [pytest.param(False, marks=heavy), True])
def test_precompute_needs_no_disk(server, url, bucketed):
    precompute(url, 24, bucketed=bucketed)
    assert stored(url) == undisturbed(24)
    assert_tidy(server, url)


@heavy
@pytest.mark.parametrize("fault", UPLOAD_FAULTS)
def test_a_shard_in_many_parts_survives_a_spoilt_part(proxy, url, fault):
    faults = iter([None, fault])
    proxy.fault = lambda request: next(faults, None) if is_upload(request, ".safetensors") else None
    values = torch.arange(4 * 2**20, dtype=torch.float32).view(16, -1)
    with LatentWriter(url) as writer:
        writer.write({"latent": values})
    assert sum(is_upload(request, ".safetensors") for request in proxy.requests) > 4
    assert torch.equal(LatentDataset(url)[:]["latent"], values)


@heavy
def test_a_writer_stays_alive_for_longer_than_its_silence(url):
    with LatentWriter(url, **SHORT_SILENCE) as writer:
        time.sleep(5)
        assert "Another writer is at work" in launch(write_rows, 1, url, 8)[0].error
        writer.write(batch_of(range(4)))


@heavy
@pytest.mark.parametrize("trouble", ["kill", "full", "dropped uploads"])
@pytest.mark.parametrize("seed", range(4))
def test_after_any_trouble_other_ranks_end_in_the_rows_of_an_undisturbed_run(server, proxy, url, trouble, seed):
    rng = random.Random(f"{trouble} {seed}")
    first, second = rng.sample([1, 2, 3], 2)
    old_rows = 30 * (seed % 2)
    options = {"bucketed": seed > 1, "append": bool(old_rows), "shard_size": 600, **SHORT_SILENCE}
    if old_rows:
        precompute(url, old_rows, **options)

    def spoil(request):
        return rng.choice([*UPLOAD_FAULTS, *[None] * 12]) if request.method != "GET" else None

    if trouble == "kill":
        victim = rng.randrange(first)
        fault = (victim, rng.randrange(2, 12), rng.random() / 200)
        outcomes = launch(precompute_with, first, url, 120, options | {"fault": fault})
        assert outcomes[victim].exit_code == -signal.SIGKILL
    else:
        room = iter(range(rng.randrange(5, 30)))
        faults = {"full": lambda request: "507" if is_upload(request) and next(room, None) is None else None}
        proxy.fault = faults.get(trouble, spoil)
        outcomes = launch(precompute_with, first, url, 120, options | {"storage_options": {"timeout": 4, "retries": 0}})
        assert any("Cannot write s3://" in outcome.error for outcome in outcomes)
    if old_rows:
        assert stored(url) == undisturbed(old_rows)
    else:
        with pytest.raises(LatentsError):
            LatentDataset(Source(url))

    proxy.fault = spoil if trouble == "dropped uploads" else lambda request: None
    run_ranks(precompute_with, second, url, 120, options)
    assert stored(url) == undisturbed(120)
    assert manifest_of(server, url)["skipped"] == skipped_in(120)
    assert_tidy(server, url)
