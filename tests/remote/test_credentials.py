"""Where credentials come from, and where they must not go."""

import logging
import pickle
import traceback

import pytest
import torch

from lightning_latents import Join, LatentDataset, LatentsError, Source
from lightning_latents.storage.remote.connection import aws
from tests.remote.proxy import Handler, Quiet, serving
from tests.remote.servers import ENVIRONMENT
from tests.remote.support import checked_ids, flat, heavy, loader_of

KEY_ID, SECRET = ENVIRONMENT["AWS_ACCESS_KEY_ID"], ENVIRONMENT["AWS_SECRET_ACCESS_KEY"]


def printed(error):
    return "".join(traceback.format_exception(error.type, error.value, None))


@pytest.mark.parametrize(
    "arguments",
    [
        {"storage_options": {name: "hunter2"}}
        for name in (
            *("secret_access_key", "aws_access_key_id", "AWS_SESSION_TOKEN", "key", "account_key", "sas_key"),
            *("service_account_key", "bearer_token", "client_secret", "password", "connection_string"),
        )
    ]
    + [
        {"storage_options": {"client_options": {"default_headers": {"Authorization": "hunter2"}}}},
        {"storage_options": {"default_headers": {"X-Auth": "hunter2"}}},
        {"storage_options": {"endpoint": "http://me:hunter2@127.0.0.1"}},
        {"storage_options": {"proxy_url": "me:hunter2@127.0.0.1:3128"}},
        {"path": "s3://me:hunter2@data/rows"},
        {"path": "s3://me:hunter2/with/slashes@data/rows"},
        {"path": ["https://127.0.0.1/a.safetensors?X-Amz-Signature=hunter2"]},
        {"join": "https://127.0.0.1/labels.csv?sig=hunter2"},
        {"rows": "https://127.0.0.1/rows.txt?sig=hunter2"},
        {"exclude": "https://me:hunter2@127.0.0.1/rows.txt"},
    ],
    ids=str,
)
def test_a_secret_in_the_settings_is_refused_without_being_repeated(arguments):
    with pytest.raises(LatentsError, match="credentials come from the environment") as error:
        Source(**{"path": "s3://data/rows"} | arguments)
    assert "hunter2" not in printed(error)


def test_what_only_looks_like_a_secret_is_accepted():
    Source("abfss://container@account.dfs.core.windows.net/rows", join=Join("s3://data/a@b:c/labels.csv"))
    Source("s3://data/shard-??.npy", storage_options={"skip_signature": True, "endpoint": "http://127.0.0.1:9000"})
    assert Source("s3://data/split=*/part-?/day=1/*.npy").path.endswith(".npy")
    assert Source("https://127.0.0.1:8443/@team/rows").path.endswith("rows")


def test_a_server_that_repeats_the_credentials_gets_them_into_no_error_or_log(small, proxy, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "dummy-session-token")
    proxy.fault = lambda request: "echo"
    with pytest.raises(LatentsError, match="HTTP 403 Forbidden, SignatureDoesNotMatch") as error:
        LatentDataset(small.url)
    assert KEY_ID in proxy.requests[0].authorization
    assert error.value.__context__.__context__ is None
    for secret in (KEY_ID, SECRET, "dummy-session-token", "Signature="):
        assert secret not in printed(error) + caplog.text


def test_no_state_pickle_or_cached_file_holds_a_credential(small, tmp_path):
    loader = loader_of(small.url)
    list(loader)
    saved = [pickle.dumps(loader.state_dict()), pickle.dumps(loader.dataset)]
    saved += [path.read_bytes() for path in (tmp_path / "cache").rglob("*") if path.is_file() and path.stat().st_size]
    assert not [content for content in saved if KEY_ID.encode() in content or SECRET.encode() in content]


def test_corrected_credentials_take_effect_in_the_same_process(small, proxy, monkeypatch):
    proxy.fault = lambda request: None if KEY_ID in request.authorization else "403"
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "MISTYPED")
    with pytest.raises(LatentsError, match="Check the credentials"):
        LatentDataset(small.url)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY_ID)
    assert len(LatentDataset(small.url)) == small.rows


@pytest.fixture
def no_keys(monkeypatch):
    """The metadata service is one of our own, which has nothing to give."""

    class NoRole(Handler):
        def do_PUT(self):
            self.answer(404, {}, b"")

    with serving(Quiet(("127.0.0.1", 0), NoRole)) as service:
        for name in ("AWS_METADATA_ENDPOINT", "AWS_EC2_METADATA_SERVICE_ENDPOINT"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{service.server_port}")
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        yield


def test_a_profile_gives_the_keys_the_region_and_the_endpoint(small, proxy, monkeypatch, tmp_path, no_keys):
    (tmp_path / "keys").write_text(f"[lab]\naws_access_key_id = {KEY_ID}\naws_secret_access_key = {SECRET}\n")
    (tmp_path / "config").write_text(f"[profile lab]\nregion = eu-west-3\nendpoint_url = {proxy.endpoint}\n")
    for name in ("AWS_ENDPOINT_URL", "AWS_REGION", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert checked_ids(loader_of(small.url)) == checked_ids(loader_of(small.folder))
    assert all(KEY_ID in request.authorization and "eu-west-3" in request.authorization for request in proxy.requests)

    monkeypatch.setenv("AWS_PROFILE", "lba")
    with pytest.raises(LatentsError, match=r"s3://data/small: the AWS profile 'lba' .*ProfileNotFound"):
        LatentDataset(small.url)


@pytest.fixture
def profile(monkeypatch, tmp_path):
    """Writes the default profile, which then is all that can name an endpoint."""
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return lambda text: (tmp_path / "config").write_text(f"[default]\n{text}\n")


ELSEWHERE = "http://127.0.0.1:1"
SERVICES = "services = lab\n[services lab]\n{} =\n  endpoint_url = {}"


def test_the_services_section_of_a_profile_gives_the_endpoint(small, proxy, profile, monkeypatch):
    profile(f"endpoint_url = {ELSEWHERE}\n" + SERVICES.format("s3", proxy.endpoint))
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", ELSEWHERE)
    assert len(LatentDataset(Source(small.url, storage_options={"retries": 0}))) == small.rows


def test_an_endpoint_in_the_options_is_never_overruled_in_silence(small, proxy, monkeypatch):
    source = Source(small.url, storage_options={"endpoint": proxy.endpoint, "retries": 0})
    monkeypatch.setenv("AWS_ENDPOINT_URL", ELSEWHERE)
    assert len(LatentDataset(source)) == small.rows
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", ELSEWHERE)
    with pytest.raises(LatentsError, match=f"{proxy.endpoint}, but AWS_ENDPOINT_URL_S3 .* {ELSEWHERE}. Unset"):
        LatentDataset(source)


@pytest.mark.parametrize(
    ("variables", "text", "expected"),
    [
        ({"AWS_ENDPOINT_URL_STS": ELSEWHERE}, "", None),
        ({}, SERVICES.format("sts", ELSEWHERE), None),
        ({"AWS_ENDPOINT_URL_S3": "http://127.0.0.1:2", "AWS_ENDPOINT_URL": ELSEWHERE}, "", "http://127.0.0.1:2"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:2"}, SERVICES.format("s3", ELSEWHERE), "http://127.0.0.1:2"),
        ({}, f"ignore_configured_endpoint_urls = true\nendpoint_url = {ELSEWHERE}", None),
        ({"AWS_ENDPOINT_URL": ELSEWHERE}, "ignore_configured_endpoint_urls = true", "https://s3.amazonaws.com"),
    ],
)
def test_the_endpoint_is_the_one_that_botocore_resolves(profile, monkeypatch, variables, text, expected):
    """Only the value is looked at, so that no request can leave the machine."""
    profile(text)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    endpoint = aws.complete_options({}).get("endpoint")
    assert (endpoint and endpoint.replace(".us-east-1", "")) == expected


def test_missing_credentials_are_named_and_a_public_bucket_needs_none(small, proxy, no_keys):
    with pytest.raises(LatentsError, match=r"s3://data/small: no credentials could be had.*skip_signature"):
        LatentDataset(small.url)
    with pytest.raises(LatentsError, match=r"labels.csv: no credentials could be had"):
        LatentDataset("s3://data/labels.csv")
    assert proxy.requests == []
    proxy.fault = lambda request: "418"
    with pytest.raises(LatentsError, match="HTTP 418"):
        LatentDataset(Source(small.url, storage_options={"skip_signature": True}))
    assert proxy.requests[0].authorization is None


@heavy
@pytest.mark.filterwarnings("ignore:LightningCLI's args", "ignore:The dirpath has changed")
def test_a_trainer_saves_no_credential_and_its_checkpoint_resumes_on_a_local_copy(data, tmp_path):
    from lightning.pytorch import LightningModule
    from lightning.pytorch.cli import LightningCLI

    from lightning_latents import LatentDataModule

    seen = []

    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            seen.extend(checked_ids([batch]))
            return self.weight * batch["latent"].mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-9)

    def fit(path, steps, checkpoint=None):
        trainer = {"max_steps": steps, "default_root_dir": str(tmp_path / "run"), "accelerator": "cpu"}
        trainer |= {"enable_progress_bar": False, "enable_model_summary": False}
        source = {"path": str(path), "cache_limit": data.size // 4}
        shuffle = {"window_blocks": 2}
        arguments = {"trainer": trainer, "data": {"train": source, "batch_size": 16, "shuffle": shuffle}}
        cli = LightningCLI(Model, LatentDataModule, args=arguments, run=False, seed_everything_default=0)
        cli.trainer.fit(cli.model, cli.datamodule, ckpt_path=checkpoint)
        cli.trainer.save_checkpoint(tmp_path / "run/last.ckpt")

    fit(data.url, 50)
    saved = {path.name: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}
    assert data.url.encode() in saved["config.yaml"]
    assert not [name for name, content in saved.items() if KEY_ID.encode() in content or SECRET.encode() in content]
    fit(data.folder, 90, tmp_path / "run/last.ckpt")
    fit(data.url, 128, tmp_path / "run/last.ckpt")
    assert seen == checked_ids(loader_of(data.folder))
    assert sorted(flat(seen)) == list(range(data.rows))
