"""`tandem.Session` as a user calls it, against stock transformers, peft and `main_ppo`."""

import asyncio
import gc
import re
import runpy
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp

import tandem
from tests.support.launches import (
    ACTOR,
    ROOT,
    letter_task,
    needs_vllm,
    read_metrics,
    train,
    wait_until,
)
from tests.support.models import stock_adapted, stock_model, write_adapter, write_chat_model
from trainer.storage.episode_files import SavedStep

EXAMPLES = ROOT / "examples" / "session"
PROMPT = list(range(40, 60))
# With these, a step subtracts the gradient itself from the weights.
PLAIN_STEP = {"lr": 1e6, "eps": 1e6, "betas": (0, 0), "weight_decay": 0, "grad_clip": None}


def settings(model, folder, *further):
    return [
        f"model.path={model}",
        "rollout.name=hf",
        "trainer={device:cpu,launcher:local,precision:fp32}",
        f"trainer.default_local_dir={folder}/session",
        *further,
    ]


def log_probs_of(model, prompt, response, temperature=1.0):
    logits = model(torch.tensor([[*prompt, *response]])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(response)), list(response)]


def assert_sampled_from(model, samples, temperature=1.0):
    for sample in samples:
        expected = log_probs_of(model, sample.prompt, sample.tokens, temperature)
        np.testing.assert_allclose(sample.log_probs, expected.detach(), atol=2e-4)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def started(model, tmp_path_factory):
    with tandem.Session(settings(model, tmp_path_factory.mktemp("whole"))) as session:
        yield session


@pytest.fixture
def session(started, model):
    started.load(model, optimizer=False).result()
    return started


def test_the_example_has_the_gradient_of_main_ppo(session, model, tmp_path):
    further = "trainer={total_training_steps:1,save_episodes:[1]}", f"{ACTOR}.optim.lr=1e-5"
    train(*letter_task(tmp_path, model), "data.val_files=[]", *further)
    batch = SavedStep.read(tmp_path / "run/episodes/step_1.npz").episodes
    groups, rewards = [], []
    for group_id, prompt in batch.prompts.items():
        own = batch.take(batch.groups == group_id)
        pairs = zip(own.split(own.token_ids), own.split(own.sampler_log_probs), strict=True)
        ids = prompt.token_ids.tolist()
        groups.append([tandem.Sample(ids, one.tolist(), "", old, False, 0) for one, old in pairs])
        rewards.append(own.scores.tolist())

    assert len((EXAMPLES / "grpo.py").read_text().splitlines()) < 60
    runpy.run_path(EXAMPLES / "grpo.py")["learn"](session, groups, rewards)
    session.save(tmp_path / "saved").result()

    def first_moments(folder):
        """After one step they are a tenth of the gradient."""
        [index] = folder.rglob(".metadata")
        stored = dcp.FileSystemReader(index.parent).read_metadata().state_dict_metadata
        state = {key: torch.empty(one.size) for key, one in stored.items() if key[-4:] == "_avg"}
        dcp.load(state, checkpoint_id=index.parent, no_dist=True)
        return state

    expected = first_moments(tmp_path / "run/global_step_1")
    assert expected and read_metrics(tmp_path)[1]["actor/grad_norm"] > 0.1
    torch.testing.assert_close(first_moments(tmp_path / "saved"), expected, atol=1e-7, rtol=1e-3)


def test_a_loss_of_ones_own_on_given_tokens_adds_up_over_calls(session, model, tmp_path):
    def squared(log_probs, aim, factor):
        return factor * (log_probs - aim) ** 2

    rows = [tandem.Row(PROMPT, [7, 8, 9], aim=[-1, -2, -3]), tandem.Row([5], [6, 7], aim=-4)]
    passes = [session.forward_backward([row], squared, factor=0.01) for row in rows]
    step = session.optim_step(**PLAIN_STEP)
    session.save(tmp_path / "saved", optimizer=False).result()

    stock = stock_model(model)
    for row, future in zip(rows, passes, strict=True):
        log_probs = log_probs_of(stock, row.prompt, row.response)
        (loss := squared(log_probs, torch.tensor(row.columns["aim"]), 0.01).sum()).backward()
        assert future.result().loss == pytest.approx(loss.item(), rel=1e-4)
        np.testing.assert_allclose(future.result().log_probs[0], log_probs.detach(), atol=1e-4)
    trained = dict(stock_model(tmp_path / "saved").named_parameters())
    for name, weight in stock.named_parameters():
        torch.testing.assert_close(weight - trained[name], weight.grad, atol=1e-5, rtol=1e-3)
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in stock.parameters()])
    assert step.result()["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)


def assert_samples_keep_their_place(session, model, folder):
    before = session.sample(PROMPT, 3, max_tokens=40, stop_ids=[], temperature=0.7)
    session.forward_backward([tandem.Row(PROMPT, [7, 8, 9])], "cross_entropy")
    session.optim_step(1e-2)
    after = session.sample([{"role": "user", "content": "Hi"}], 2, max_tokens=5, seed=1)
    session.save(folder / "saved").result()
    assert_sampled_from(stock_model(model), before.result(), 0.7)
    assert_sampled_from(stock_model(folder / "saved"), after.result())
    assert [len(one.tokens) for one in before.result() if one.is_truncated] == [40] * 3
    assert after.result()[0].version == before.result()[0].version + 1
    assert session.tokenizer.decode(after.result()[0].prompt).endswith("assistant\n")


def test_a_sample_comes_from_the_weights_at_its_place_in_the_order(session, model, tmp_path):
    assert_samples_keep_their_place(session, model, tmp_path)


def test_a_samples_row_is_scored_as_it_was_drawn(session):
    async def draw():
        return await session.sample(PROMPT, 4, max_tokens=6, temperature=0.5, top_k=5, seed=3)

    samples, again = asyncio.run(draw()), asyncio.run(draw())
    assert [one.tokens for one in samples] == [one.tokens for one in again]
    assert len({tuple(one.tokens) for one in samples}) > 1
    scored = session.forward([sample.row() for sample in samples]).result()
    for sample, log_probs in zip(samples, scored.log_probs, strict=True):
        np.testing.assert_allclose(log_probs, sample.log_probs, atol=2e-4)


def test_a_mistake_fails_its_call_and_its_step_and_nothing_else(session):
    good = tandem.Row(PROMPT, [7, 8])
    before = session.forward([good]).result().log_probs
    for rows, loss, message in [
        ([tandem.Row(PROMPT, [10**6])], "cross_entropy", "1,?000,?000"),
        ([good], "ppo", "advantages"),
        ([good], "cross_entropi", "cross_entropy"),
        ([good], lambda log_probs: 1 / 0, "ZeroDivisionError"),
        ([good], lambda log_probs: log_probs * float("inf"), "The loss is -inf"),
    ]:
        session.forward_backward([good], "cross_entropy")
        failed, step = session.forward_backward(rows, loss), session.optim_step(1e-2)
        with pytest.raises(tandem.UserError, match=message):
            failed.result()
        with pytest.raises(tandem.UserError, match="No step was taken"):
            step.result()
    lock = threading.Lock()
    with pytest.raises(tandem.UserError, match="cannot be sent"):
        session.forward_backward([good], lambda log_probs: lock)
    with pytest.raises(tandem.UserError, match="No step was taken"):
        session.optim_step(1e-2).result()
    for prompt, options, message in [
        ("text", {}, "token ids, or a list of messages"),
        ([], {}, "0 tokens"),
        ([1] * 512, {}, "max_model_len"),
        ([-1], {}, "the id -1"),
        (PROMPT, {"max_tokens": np.ones(2)}, "max_tokens is"),
        (PROMPT, {"temperature": float("nan"), "n": 0}, "(?s)n is 0.*temperature is nan"),
    ]:
        with pytest.raises(tandem.UserError, match=message):
            session.sample(prompt, **options).result()
    with pytest.raises(tandem.UserError, match=r"model\.lora_rank"):
        session.frozen().sample(PROMPT).result()
    assert session.sample(PROMPT, 64, stop_ids=[]).cancel()
    np.testing.assert_array_equal(session.forward([good]).result().log_probs, before)


def test_calls_beside_each_other_get_their_own_top_log_probs(session):
    futures = {k: session.sample(PROMPT, max_tokens=3, top_log_probs=k) for k in (8, 0, 2)}
    tops = {k: future.result()[0].top_ids for k, future in futures.items()}
    assert (tops[8].shape[1], tops[0], tops[2].shape[1]) == (8, None, 2)


def test_a_loss_reads_the_callers_own_config_from_any_thread(session, monkeypatch, tmp_path):
    config = types.ModuleType("config")
    config.__file__, config.FACTOR = str(tmp_path / "config.py"), 3
    monkeypatch.setitem(sys.modules, "config", config)

    def scored(_):
        row = tandem.Row(PROMPT, [7])
        return session.forward([row], lambda log_probs: config.FACTOR * log_probs).result()

    with ThreadPoolExecutor(4) as threads:
        for output in threads.map(scored, range(8)):
            assert output.loss == pytest.approx(3 * output.log_probs[0][0])


def test_saving_again_keeps_what_others_have_put_in_the_folder(session, tmp_path):
    session.save(folder := tmp_path / "saved").result()
    (folder / "notes.txt").write_text("mine")
    session.save(folder, optimizer=False).result()
    assert (folder / "notes.txt").read_text() == "mine" and not (folder / "shards").exists()


def test_an_error_that_nobody_reads_is_raised_by_a_later_call(session):
    session.save("/proc/no/folder")
    with pytest.raises(tandem.UserError, match="/proc/no") as raised:
        for _ in range(3):
            session.forward([tandem.Row([1], [2])]).result()
            gc.collect()
    assert "never read" in raised.value.__notes__[0]


def test_wrong_settings_are_refused_together():
    with pytest.raises(tandem.UserError) as raised:
        tandem.Session({"rollout.n": 8, "model.lora_rnak": 4, "session.max_rank": 8})
    for part in ("rollout.n is not read", "mean model.lora_rank?", "model.path", "max_rank is"):
        assert part in str(raised.value)


SEPARATE = ["trainer.launcher=ray", "rollout.nnodes=1", "trainer.n_gpus_per_node=1"]
LAYOUTS = {
    "two ranks": ["trainer.launcher=ray", "trainer.n_gpus_per_node=2"],
    "separate": SEPARATE,
    "awake": ["rollout.free_cache_engine=false"],
    "vllm": pytest.param(["rollout.name=vllm"], marks=needs_vllm),
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_samples_keep_their_place_in_every_layout(model, tmp_path, layout):
    with tandem.Session(settings(model, tmp_path, *layout)) as session:
        assert_samples_keep_their_place(session, model, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [[], *LAYOUTS.values()], ids=["local", *LAYOUTS])
def test_adapters_train_and_sample_side_by_side(model, tmp_path, layout):
    start = write_adapter(tmp_path / "start", model)
    own = f"model.lora_adapter_path={start}", "session.max_rank=8"
    with tandem.Session(settings(model, tmp_path, *own, *layout)) as session:
        other, diverging = session.new_adapter(8), session.new_adapter()
        for policy, lr in ((session, 1e-2), (other, 1e-2), (diverging, 1e12)):
            policy.forward_backward([tandem.Row(PROMPT, [7, 8, 9])], "cross_entropy")
            policy.optim_step(lr).exception()
        policies = session, other, session.frozen(start), session.frozen(), diverging
        *futures, last = (policy.sample(PROMPT, 2, max_tokens=8) for policy in policies)
        session.save(tmp_path / "first")
        other.save(tmp_path / "other").result()
        for name, future in zip(("first", "other", "start", None), futures, strict=True):
            stock = stock_model(model)
            expected = stock_adapted(stock, tmp_path / name) if name else stock
            assert_sampled_from(expected, future.result())
        assert isinstance(last.exception(), tandem.UserError | None)
        diverging.close()
        with pytest.raises(tandem.UserError, match="removed"):
            diverging.sample(PROMPT).result()
        with pytest.raises(tandem.UserError, match="max_rank"):
            session.new_adapter(16)
        assert len(list(tmp_path.glob("session/snapshots-*/*"))) == 3

        # The calls of other queues wait for a save into their folder, and so does closing.
        other.forward_backward([tandem.Row(PROMPT, [7, 8, 9])], "cross_entropy")
        other.optim_step(1e-2)
        other.save(tmp_path / "other")
        later = session.frozen(tmp_path / "other").sample(PROMPT, max_tokens=8)
        other.save(tmp_path / "last")
        other.close()
        assert_sampled_from(stock_adapted(stock_model(model), tmp_path / "last"), later.result())
    assert not list(tmp_path.glob("session/snapshots-*"))


@pytest.mark.slow
def test_a_script_that_just_ends_saves_and_one_that_is_killed_leaves_no_process(model, tmp_path):
    opening = f"import tandem; session = tandem.Session({settings(model, tmp_path)!r})\n"
    subprocess.run([sys.executable, "-c", opening + "session.save('it')"], cwd=tmp_path, check=True)
    assert (tmp_path / "it" / "config.json").is_file()

    script = opening + "print('ready', flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as caller:
        assert "ready\n" in caller.stdout
        children = psutil.Process(caller.pid).children(recursive=True)
        caller.kill()

    def has_ended(process):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE

    assert children
    wait_until(lambda: all(map(has_ended, children)), 30)


@pytest.mark.slow
def test_a_killed_session_fails_its_calls(model, tmp_path):
    with tandem.Session(settings(model, tmp_path)) as session:
        future = session.sample(PROMPT, 64, stop_ids=[])
        session._process.process.kill()
        with pytest.raises(tandem.RunError, match="status -9"):
            future.result(30)
        with pytest.raises(tandem.RunError, match="status -9"):
            session.optim_step(1e-3)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("name", "figure"),
    [("grpo", "reward"), ("expert_and_replay", "reward"), ("self_play", "hider")],
)
def test_an_example_teaches_the_real_model(tmp_path, name, figure):
    line = [sys.executable, EXAMPLES / f"{name}.py", "trainer.device=cpu"]
    printed = subprocess.check_output(line, cwd=tmp_path, text=True)
    print(printed)
    values = list(map(float, re.findall(rf"(?m)^step .*{figure} ([\d.]+)", printed)))
    assert np.mean(values[-3:]) > np.mean(values[:2]) + 0.15


@pytest.mark.slow
def test_a_whole_model_that_has_diverged_gives_no_samples(model, tmp_path):
    with tandem.Session(settings(model, tmp_path)) as session:
        session.save(tmp_path / "sound")
        session.forward_backward([tandem.Row(PROMPT, [7])], "cross_entropy")
        assert session.optim_step(1e12, weight_decay=1e12).exception()
        with pytest.raises(tandem.UserError, match="NaN, infinite or huge"):
            session.sample(PROMPT, max_tokens=4).result()
        session.load(tmp_path / "sound")
        assert_sampled_from(stock_model(model), session.sample(PROMPT, max_tokens=4).result())
