"""The key, the limits, retries, and clients that fail. Requests are made by hand."""

import json
import os
import shutil
import socket
import time
from concurrent.futures import Future
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

import numpy as np
import pytest
from tinker import types
from tinker.proto import tinker_public_pb2 as pb

from config.errors import UserError, printable
from config.schema.serve import ServeConfig
from tests.support.launches import wait_until
from tests.support.tinker_servers import datum, lesson, server_on
from trainer.serve import order, routes
from trainer.serve import server as server_module
from trainer.serve.access import Key, is_private, listen
from trainer.serve.command import main
from trainer.serve.folder import locked
from trainer.serve.offer import model_names
from trainer.serve.store import Store

slow = pytest.mark.slow


def loss_after(server, model_id, number):
    reply = server.result(server.passing(model_id, number, forward_only=True))
    return pb.ForwardBackwardOutput.FromString(reply).metrics["loss:sum"]


@pytest.fixture(scope="module")
def alone(server):
    """The loss after one step, for a client to which nothing happens."""
    model = server.adapter()
    untrained = loss_after(server, model, 1)
    server.passing(model, 2), server.step(model, 3)
    trained = loss_after(server, model, 4)
    assert trained < untrained - 0.1
    return trained


def assert_refused(reply, cause, status=400):
    assert reply[0] == status and cause in reply[1]["detail"], reply


def test_it_listens_on_loopback_unless_told_otherwise():
    with listen(ServeConfig(port=0)) as listener:
        assert listener.getsockname()[0] == "127.0.0.1" and is_private(listener)


def test_a_taken_port_or_folder_is_said_before_the_model_is_read(tmp_path):
    line = ["model.path=/no/such/model", f"trainer.default_local_dir={tmp_path}"]
    with listen(ServeConfig(port=0)) as other, pytest.raises(UserError, match=r"Port .* is in use"):
        main([*line, f"serve.port={other.getsockname()[1]}"])
    with locked(tmp_path), pytest.raises(UserError, match=f"in use by process {os.getpid()}"):
        main([*line, "serve.port=0"])


def test_a_made_key_is_private_lasting_and_hidden(tmp_path, monkeypatch):
    text = Key(tmp_path, is_private=False).file.read_text()
    assert (tmp_path / "api_key").stat().st_mode & 0o777 == 0o600
    assert Key(tmp_path, False).matches(text) and text not in printable(f"a {text} b")
    (tmp_path / "api_key").chmod(0o644)
    assert not Key(tmp_path, False).matches(text)
    monkeypatch.setenv("TINKER_API_KEY", "tml-short")
    assert Key(tmp_path, is_private=True).matches("tml-short")
    with pytest.raises(UserError, match="other machines can reach"):
        Key(tmp_path, is_private=False)
    monkeypatch.setenv("TINKER_API_KEY", "other")
    with pytest.raises(UserError, match="starts with tml-"):
        Key(tmp_path, is_private=True)


def test_every_route_needs_the_key(server, session, tmp_path):
    application = routes.Routes(
        session, Store(tmp_path / "c", 1), Key(tmp_path, True)
    ).application()
    listed = [route for route in application.router.routes() if route.method != "HEAD"]
    assert len(listed) > 30
    for route in listed:
        path = route.resource.canonical.replace("{", "").replace("}", "")
        for key in ("", server.key[:-1], "tml-é"):
            status = 403 if route.name == "download" else 401
            assert server.send(path, {}, route.method, key)[0] == status, path


def test_a_link_opens_one_file_of_an_export_for_a_while(server):
    model = server.adapter()
    server.save(model, 1, "save_weights_external", path="e")
    route = f"training_runs/{model}/checkpoints/external_weights/e/external_weights_urls"

    def link():
        parts = urlsplit(server.send(route, method="GET")[1]["urls"]["adapter_config.json"])
        return f"{parts.path}?{parts.query}"

    assert server.send(link(), method="GET", key="")[1]["lora_alpha"] == 32
    for other in ("adapter_model.safetensors", "..%2Fcheckpoint.json"):
        assert server.send(link().replace("adapter_config.json", other), method="GET")[0] == 403
    assert server.send(link().replace("expires=", "expires=1"), method="GET")[0] == 403
    with mock.patch.object(routes, "LINK_LIFE_S", -1):
        assert server.send(link(), method="GET")[0] == 403


def test_no_request_names_a_file_or_runs_code(server, tmp_path):
    client = server.open()
    model = server.adapter(client)
    for number, name in enumerate(["../x", str(tmp_path / "x"), "..", "a\nb", ""], start=1):
        assert "cannot be named" in server.save(model, number, path=name)["error"]
    server.save(model, 6, path="real")
    real = next(one for one in server.saved_folders() if (one / "checkpoint.json").exists())
    outside = shutil.copytree(real / "adapter", tmp_path / "outside")
    for path in (str(outside), f"tinker://{model}/weights/../weights/real", f"tinker://{outside}"):
        body = {"session_id": client, "model_seq_id": 1, "path": path, "optimizer": False}
        assert_refused(server.send("load_weights", body), "no checkpoint", 404)
    for number, loss in enumerate(["custom", "builtins.print"], start=7):
        assert_refused(server.passing(model, number, loss=loss), "has no loss")
    assert_refused(server.send("create_custom_loss", {}), "does not have", 404)
    plugin = {"path": "p", "age_encryption_recipients": ["age1example1qyqszqgpzytjc4"]}
    assert "only X25519" in server.save(model, 9, "save_weights_external", **plugin)["error"]
    assert [one.name for one in tmp_path.iterdir()] == ["outside"]


def test_a_clients_text_stays_out_of_the_log(server, messages, capfd):
    text, client = "\x1b[2J\nerror: forged", server.open()
    server.save(server.adapter(client), 1, path=text)
    assert server.creation(f"{client}:{text}")[0] == 400
    address = urlsplit(server.url)
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(f"GET / HTTP/1.1\r\nX-API-Key {server.key}{text}\r\n\r\n".encode())
        assert b"400" in connection.recv(100)
    logged = messages.text + capfd.readouterr().err
    assert "begins" in logged and "forged" not in logged and server.key not in logged


def test_requests_run_in_the_order_of_their_numbers_and_once(server, alone):
    client = server.open()
    model = server.adapter(client)
    step, _ = server.step(model, 2), server.step(model, 2)
    assert server.passing(model, 1) == server.passing(model, 1)
    first = server.result(step)
    assert server.result(server.creation(client))["model_id"] == model
    assert server.result(server.step(model, 2)) == first
    assert loss_after(server, model, 3) == alone
    sampler = server.sampler(client)
    assert server.result(server.sampling(sampler)) == server.result(server.sampling(sampler))
    assert_refused(server.sampling(sampler, prompt=[7]), "same seq_id")


def test_a_poll_is_held_and_a_gap_costs_only_its_own_step(server, alone, monkeypatch):
    monkeypatch.setattr(routes, "HELD_POLL_S", 0.05)
    monkeypatch.setattr(order, "GAP_TIMEOUT_S", 0.3)
    model = server.adapter()
    server.passing(model, 1, [lesson(9.0)])
    step, started = server.step(model, 3), time.monotonic()
    poll = {"request_id": step[1]["request_id"]}
    assert server.send("retrieve_future", poll) == (408, {"queue_state": "active"})
    assert time.monotonic() - started >= 0.05
    assert "seq_id 2 has never arrived" in server.result(step)["error"]
    assert "does not have this result" in server.result(server.passing(model, 2))["error"]
    server.passing(model, 4), server.step(model, 5)
    assert loss_after(server, model, 6) == alone


@slow
def test_a_refused_step_takes_its_gradient_with_it(server, alone):
    model = server.adapter()
    server.passing(model, 1, [lesson(9.0)]), server.passing(model, 2, [lesson(np.nan)])
    other = {"model_id": model, "seq_id": 3, "optimizer_params": {"type": "other"}}
    assert_refused(server.send("optim_step", other), "only AdamW")
    server.passing(model, 4), server.step(model, 5)
    assert loss_after(server, model, 6) == alone


@slow
def test_a_client_with_many_samples_lets_another_go_first(session, tmp_path):
    limits = {"max_running_samples": 2, "max_client_adapters": 1}
    with server_on(session, tmp_path, **limits) as server:
        busy, long = server.sampler(client := server.open()), {"max_tokens": 300, "stop": []}
        replies = [server.sampling(busy, n, params=long, num_samples=2) for n in range(200)]
        with mock.patch.object(routes, "HELD_POLL_S", 0.01):
            assert isinstance(server.result(server.sampling(server.sampler(server.open()))), bytes)
            assert (
                server.send("retrieve_future", {"request_id": replies[50][1]["request_id"]})[0]
                == 408
            )
        server.adapter(client)
        assert_refused(server.creation(client, 1), "serve.max_client_adapters")
        assert server.creation(server.open())[0] == 200


@slow
def test_training_on_samples_with_a_temperature_is_warned_of(server, messages):
    client = server.open()
    server.sampling(server.sampler(client), params={"max_tokens": 1, "temperature": 0.5})
    sampled = datum([5, 6], logprobs=[-1.0], advantages=[1.0])
    server.passing(server.adapter(client), 1, [sampled], "ppo")
    assert "off-policy" in messages.text


def sparse(width, column=0):
    fields = {"shape": [1, width], "sparse_crow_indices": [0, 1], "sparse_col_indices": [column]}
    targets = types.TensorData(data=[5], dtype="int64", **fields)
    weights = types.TensorData(data=[1.0], dtype="float32", **fields)
    return datum([5, 6], target_tokens=targets, weights=weights)


def test_a_bad_pass_fails_its_step_and_harms_nothing_else(server, alone):
    bad = {
        "NaN": lesson(np.nan),
        "the token 320": datum([5, 320], weights=[1.0]),
        "the token -1": datum([-1, 5], weights=[1.0]),
        "must be (1,)": datum([5, 6], weights=[1.0, 1.0]),
        "needs exactly": datum([5, 6]),
        "rollout.max_model_len": datum([5] * 513, weights=[1.0] * 512),
        "serve.max_top_k": sparse(10**12),
        "do not fit": sparse(2, column=2),
    }
    model, other = server.adapter(), server.adapter()
    server.passing(other, 1), server.passing(model, 1, [lesson(9.0)])
    for number, (cause, one) in enumerate(bad.items(), start=2):
        assert_refused(server.passing(model, number, [lesson(), one]), cause)
    assert "NaN" in server.result(server.step(model, 10))["error"]
    server.passing(model, 11, [lesson(3e38)] * 2)
    assert server.result(server.step(model, 12))["category"] == "user"
    for route in ("forward_backward", "asample", "cancel_future"):
        assert server.send(route, b"\xff{")[0] == 400
    server.step(other, 2), server.passing(model, 13), server.step(model, 14)
    assert loss_after(server, other, 3) == loss_after(server, model, 15) == alone


@slow
def test_a_diverged_adapter_fails_only_its_own_requests(server):
    client = server.open()
    model, healthy = server.adapter(client), server.sampler(server.open())
    params = {"max_tokens": 60, "seed": 1, "stop": []}
    expected = pb.SampleResponse.FromString(
        server.result(server.sampling(healthy, 0, params=params))
    )
    beside = server.sampling(healthy, 1, params=params)
    server.passing(model, 1), server.step(model, 2, learning_rate=1e30, weight_decay=1e30)
    saved = server.save(model, 3, "save_weights_for_sampler", sampling_session_seq_id=0)
    assert "NaN" in saved["error"]
    answer = pb.SampleResponse.FromString(server.result(beside))
    assert answer.sequences[0].tokens == expected.sequences[0].tokens


def test_a_request_past_a_limit_fails_at_once(session, tmp_path):
    limits = {"max_clients": 2, "max_adapters": 1, "max_request_mb": 0.02, "max_samples": 200}
    limits |= {"max_queued": 2, "max_client_mb": 0.1, "max_disk_gb": 1e-6}
    with server_on(session, tmp_path, **limits) as server:
        client, other = server.open(), server.open()
        body = {"tags": [], "user_metadata": {}, "sdk_version": ""}
        assert_refused(server.send("create_session", body), "serve.max_clients")
        assert_refused(server.creation(client, rank=9), "session.max_rank")
        model, sampler = server.adapter(client), server.sampler(client)
        assert_refused(server.creation(other), "serve.max_adapters")
        assert_refused(server.send("asample", b" " * 30_000), "serve.max_request_mb", 413)
        assert_refused(server.sampling(sampler, num_samples=201), "serve.max_samples")
        assert_refused(server.sampling(sampler, prompt=[5] * 512), "rollout.max_model_len")
        assert_refused(server.sampling(sampler, topk_prompt_logprobs=129), "serve.max_top_k")
        assert_refused(server.sampling(sampler, topk_sample_logprobs=21), "from 0 to 20")
        assert_refused(server.sampling(sampler, params={"temperature": -1}), "temperature")
        endless = server.sampling(sampler, num_samples=200, params={"stop": []})
        assert_refused(endless, "serve.max_client_mb")
        assert_refused(server.passing(model, 1, [sparse(128)] * 100), "serve.max_client_mb")
        assert "serve.max_disk_gb" in server.save(model, 2, path="a")["error"]
        assert not server.saved_folders()
        server.passing(model, 4), server.passing(model, 5)  # These wait for number 3.
        assert_refused(server.passing(model, 6), "serve.max_queued")
        assert server.result(server.sampling(server.sampler(other)))


@slow
def test_uncollected_results_are_limited_and_collected_ones_make_room(session, tmp_path):
    with server_on(session, tmp_path, max_client_mb=0.01) as server:
        sampler = server.sampler(server.open())
        replies = [server.sampling(sampler, number) for number in range(12)]
        assert_refused(replies[-1], "serve.max_client_mb")
        server.result(replies[0]), server.result(replies[1])
        for number in range(12, 40):
            assert isinstance(server.result(server.sampling(sampler, number)), bytes)
        assert isinstance(server.result(replies[2]), bytes)


@slow
def test_snapshots_and_expired_checkpoints_leave_the_disk(session, tmp_path):
    with server_on(session, tmp_path, max_snapshots=2) as server:
        model = server.adapter()

        def snapshot(number):
            saved = server.save(
                model, number, "save_weights_for_sampler", sampling_session_seq_id=number
            )
            return saved["sampling_session_id"]

        used, unused = snapshot(1), snapshot(2)
        server.result(server.sampling(used))
        snapshot(3)
        assert_refused(server.sampling(unused), "serve.max_snapshots")
        assert isinstance(server.result(server.sampling(used, 1)), bytes)
        server.save(model, 4, path="brief", ttl_seconds=1)
        assert len(server.saved_folders()) == 3
        wait_until(lambda: len(server.saved_folders()) == 2, timeout_s=10)


@slow
def test_a_client_that_vanishes_is_cleaned_up_and_told(session, tmp_path, monkeypatch):
    monkeypatch.setattr(server_module, "TIDY_EVERY_S", 0.05)
    endless, real = Future(), session.sample

    def sample(weights, prompt, settings):
        return endless if len(prompt) else real(weights, prompt, settings)

    with (
        mock.patch.object(session, "sample", sample),
        server_on(session, tmp_path, client_timeout_s=2, max_adapters=1) as server,
    ):
        client, other = server.open(), server.open()
        model = server.adapter(client)
        path = server.save(model, 1, path="kept")["path"]
        server.save(
            model, 2, "save_weights_for_sampler", sampling_session_seq_id=1, kind="inflight"
        )
        saved = server.save(model, 3, "save_weights_for_sampler", sampling_session_seq_id=0)
        asked = server.sampling(saved["sampling_session_id"])
        wait_until(lambda: server.creation(other)[0] == 200, timeout_s=20)
        wait_until(lambda: endless.cancelled() and len(server.saved_folders()) == 1, timeout_s=5)
        assert_refused(server.step(model, 4), f"latest checkpoint, {path}", 404)
        assert "serve.client_timeout_s" in server.result(asked)["error"]
        assert server.send("session_heartbeat", {"session_id": client})[0] == 410


def test_a_client_that_closes_still_gets_its_queued_save(server):
    client = server.open()
    model = server.adapter(client)
    server.passing(model, 1), server.step(model, 2)
    server.send("save_weights", {"model_id": model, "seq_id": 3, "path": "last"})
    server.send(f"sessions/{client}/finish", {})
    asked = {"tinker_path": f"tinker://{model}/weights/last"}
    wait_until(lambda: server.send("weights_info", asked)[0] == 200, timeout_s=20)


def test_a_new_server_reads_what_was_saved_and_clears_the_rest(session, tmp_path, alone, messages):
    with server_on(session, tmp_path) as server:
        model = server.adapter()
        server.passing(model, 1), server.step(model, 2)
        path = server.save(model, 3, path="kept")["path"]
        [kept] = server.saved_folders()
        server.save(model, 4, "save_weights_for_sampler", sampling_session_seq_id=0)
    record = json.loads((kept / "checkpoint.json").read_text())
    others = {"a" * 32: record | {"format": 2}, "b" * 32: {}, "c" * 32: record | {"created": 0}}
    for name, content in others.items():
        (kept.parent / name).mkdir()
        (kept.parent / name / "checkpoint.json").write_text(json.dumps(content))
    (kept.parent / "notes").mkdir()
    with server_on(session, tmp_path) as server:
        left = {one.name for one in server.saved_folders()}
        assert left == {kept.name, "a" * 32, "b" * 32, "notes"} and "newer Tandem" in messages.text
        assert_refused(server.step(model, 5), "has restarted", 404)
        body = {"session_id": server.open(), "model_seq_id": 0, "path": path, "optimizer": True}
        loaded = server.result(server.send("load_weights", body))["model_id"]
        assert loss_after(server, loaded, 1) == alone


# What the first release has written. Never change it: users' checkpoints have this form.
FORMAT_1 = """{"format": 1, "kind": "weights", "name": "a", "user_metadata": null,
"run": {"id": "c:train:0", "base_model": "m", "rank": 2, "attention": true, "mlp": true,
"head": false, "user_metadata": {"x": "y"}}, "created": 1798730000.5, "expires": null}"""


def test_a_record_of_format_1_opens(tmp_path):
    (tmp_path / ("a" * 32)).mkdir()
    (tmp_path / ("a" * 32) / "checkpoint.json").write_text(FORMAT_1)
    record, saved = Store(tmp_path, 1).find("tinker://c:train:0/weights/a")
    assert record.run.rank == 2 and saved.adapter == tmp_path / ("a" * 32) / "adapter"


def test_a_folder_of_two_levels_is_named_so_that_the_sdk_keeps_it_whole():
    with mock.patch.object(Path, "is_dir", return_value=True):
        assert model_names("/models/small", None)[0] == "/models/small/."
    assert model_names("owner/name", None) == ("owner/name",)
