"""Whole runs with several teachers and a reward model, behind stand-ins for vLLM's server."""

import time

import pytest
import transformers as tf

from config.errors import StopError, UserError
from tests.support.launches import (
    ACTOR,
    MODEL,
    ROLLOUT,
    letter_task,
    read_lines,
    read_metrics,
    series,
    train,
    verl_row,
    write_parquet,
)
from tests.support.models import architecture, write_chat_model, write_classifier
from tests.support.servers import stand_in
from tests.support.tasks import COLOCATED, SEPARATE, uneven_task, waiting_agent
from trainer import doctor
from trainer.served import identity

TEACHERS, LOSS = "distillation.teacher_models", "distillation.distillation_loss"
TOP_K = [f"{LOSS}.loss_mode=forward_kl_topk", f"{LOSS}.topk=5"]
COMPLETIONS = "/v1/completions"


@pytest.fixture(autouse=True)
def few_characters(monkeypatch):
    monkeypatch.setattr(identity, "CODE_POINTS", [])


def two_teachers(folder, task, even, odd):
    """Each teacher is a server or a folder, and takes the rows whose number is like its name."""
    sources = "even", "odd"
    rows = [verl_row(f"Say {n}", data_source=sources[n % 2], index=n) for n in range(24)]
    write_parquet(folder / "train.parquet", rows)
    line = [*task, "distillation.enabled=true", "data.train_batch_size=4", f"{ROLLOUT}.n=2"]
    for name, teacher in zip(sources, (even, odd), strict=True):
        where = f"url={teacher.url}" if hasattr(teacher, "url") else f"model_path={teacher}"
        line += [f"{TEACHERS}.{name}.key={name}", f"{TEACHERS}.{name}.{where}"]
    return [*line, "trainer.total_training_steps=3", "trainer.val_before_train=false"]


def elsewhere(folder, name):
    return f"trainer.default_local_dir={folder}/{name}/run"


def losses(folder):
    return series(read_metrics(folder), "distillation/loss")


def going_down_after(path, server, count):
    server.fault = lambda own, _: 503 if own == path and len(server.sent_to(path)) > count else None


def test_rows_go_to_their_teachers_and_an_outage_loses_no_step(tmp_path, tiny_model):
    task, first, second = letter_task(tmp_path, tiny_model()), tiny_model("qwen2"), tiny_model()
    train(*two_teachers(tmp_path, task, first, second), *TOP_K, elsewhere(tmp_path, "local"))
    with stand_in(first) as server:
        line = [*two_teachers(tmp_path, task, server, second), *TOP_K]
        with pytest.raises(UserError, match=r"row 2: 12 row\(s\).* 'odd', which no teacher takes"):
            train(*line, f"{TEACHERS}.odd.key=other")
        server.fault = lambda *_: 503 if (tmp_path / "run" / "metrics.jsonl").exists() else None
        with pytest.raises(StopError, match=r"(?s)has been failing.*The model of step 1 is in"):
            train(*line, "distillation.requests.outage_timeout_s=0")
        server.fault = lambda *_: None
        train(*line)
        prompts = [server.tokenizer.decode(one["prompt"]) for one in server.sent_to(COMPLETIONS)]
    numbers = [int(text.split()[1]) for text in prompts if "Say" in text]
    assert {number % 2 for number in numbers} == {0}
    assert len(losses(tmp_path)) == 3
    assert losses(tmp_path) == pytest.approx(losses(tmp_path / "local"), rel=1e-4)


def reward_model_task(folder, model):
    classifier = write_classifier(folder / "classifier", pad_token_id=259, initializer_range=0.2)
    task = [one for one in letter_task(folder, model) if "custom_reward" not in one]
    rows = [verl_row(f"Say {n}") | {"reward_model": {"style": "model"}} for n in range(8)]
    write_parquet(folder / "train.parquet", rows)
    write_parquet(folder / "val.parquet", rows[:2])
    task += ["data.train_batch_size=3", f"{ROLLOUT}.n=2", "trainer.total_training_steps=2"]
    return classifier, [*task, "reward_model.enable=true", f"reward_model.model.path={classifier}"]


def test_a_served_reward_model_scores_as_one_loaded_here_and_never_in_an_outage(
    tmp_path, tiny_model, messages
):
    classifier, task = reward_model_task(tmp_path, tiny_model())
    with stand_in(classifier) as server:
        line = [*task, f"reward.reward_model.url={server.url}"]
        going_down_after("/classify", server, 6 + 2 + 6)  # The trial, validation and one step.
        with pytest.raises(StopError, match=r"(?s)has been failing.*The model of step 1 is in"):
            train(*line, "reward.reward_model.requests.outage_timeout_s=0")
        server.fault = lambda *_: None
        train(*line)
    assert "The reward is packed" not in messages.text
    train(*task, elsewhere(tmp_path, "local"))
    assert "The reward is packed" in messages.text
    served, local = read_metrics(tmp_path), read_metrics(tmp_path / "local")
    for step, metrics in local.items():
        scores = {name: metrics[name] for name in metrics if "score/" in name or "val-" in name}
        assert {name: served[step][name] for name in scores} == pytest.approx(scores, abs=1e-5)


@pytest.mark.slow
def test_the_doctor_checks_the_servers(tmp_path, tiny_model, capsys):
    classifier, task = reward_model_task(tmp_path, tiny_model())
    with stand_in(classifier) as scorer, stand_in(tiny_model("qwen2")) as teacher:
        line = two_teachers(tmp_path, task, teacher, tiny_model())
        line += [f"reward.reward_model.url={scorer.url}", "data.reward_style_key=null"]
        doctor.main(line)
        shown = capsys.readouterr().out
        assert f"even ({teacher.url}) suits" in shown and f"at {scorer.url} suits" in shown
        doctor.main(["--rehearse", *line])
        probability = {"data": [{"probs": [0.7]}]}
        scorer.fault = lambda path, answer: answer | probability if path == "/classify" else None
        teacher.fault = lambda *_: 503
        with pytest.raises(UserError, match="2 check"):
            doctor.main(line)
        shown = capsys.readouterr().out
        assert "gives probabilities" in shown and "has not answered within 5 s" in shown


MODES = {
    "sync": [],
    "partial": [f"{ROLLOUT}.partial.enable=true"],
    "filter": [*COLOCATED, "algorithm.filter_groups.enable=true"],
    "budget": ["algorithm.rollout_budget.enable=true", f"{ROLLOUT}.n=8"],
    "lora and critic": [f"{MODEL}.lora_rank=4", "algorithm.adv_estimator=gae", *TOP_K],
    "kl": [f"{ACTOR}.use_kl_loss=true", f"{ROLLOUT}.top_p=0.9", f"{ACTOR}.ppo_mini_batch_size=2"],
    "separate": SEPARATE,
}


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize("mode", MODES)
def test_each_mode_resumes_and_replays_with_the_loss_of_a_local_teacher(tmp_path, tiny_model, mode):
    task, teacher = uneven_task(tmp_path, tiny_model()), tiny_model("qwen2")
    settings = [*MODES[mode], "trainer.total_training_steps=5", "trainer.save_freq=1"]
    settings += ["trainer.max_actor_ckpt_to_keep=9", f"critic.model.path={tiny_model(critic=True)}"]
    with stand_in(teacher) as even, stand_in(tiny_model("qwen3")) as odd:
        line = [*two_teachers(tmp_path, task, even, odd), *settings]
        metrics = tmp_path / "run" / "metrics.jsonl"
        even.fault = odd.fault = lambda *_: 503 if metrics.exists() else None
        with pytest.raises(StopError, match="The model of step"):
            train(*line, "distillation.requests.outage_timeout_s=0")
        even.fault = odd.fault = lambda *_: None
        train(*line)
        replay = [f"trainer.replay_episodes={tmp_path}/run/episodes/step_*.npz"]
        replay += ["trainer.resume_mode=disable", "trainer.launcher=local"] * (mode != "separate")
        local = two_teachers(tmp_path, task, teacher, odd)
        train(*local, *settings, *replay)
    replayed = read_lines(tmp_path / "run" / "replay" / "metrics.jsonl")
    expected = [line["data"]["distillation/loss"] for line in replayed]
    assert len(expected) == 5 and losses(tmp_path) == pytest.approx(expected, rel=2e-3)


@pytest.mark.slow
def test_requests_overlap_with_generation_and_an_agents_turns_have_their_contexts(tmp_path):
    student = write_chat_model(tmp_path / "student")
    (student / "generation_config.json").write_text(f'{{"eos_token_id": {list(range(258, 320))}}}')
    teacher = write_chat_model(tmp_path / "teacher")
    with stand_in(teacher) as server:
        for weight in server.model.parameters():
            weight.data *= 1.5
        server.model.save_pretrained(teacher, max_shard_size="200KB")
        arrivals = []
        server.fault = lambda path, _: arrivals.append((path, time.monotonic()))
        task = [*letter_task(tmp_path, student), *waiting_agent(tmp_path)]
        settings = ["data.shuffle=false", "trainer.total_training_steps=1"]
        settings += ["data.max_prompt_length=400", "data.max_response_length=100"]
        train(*two_teachers(tmp_path, task, server, server), *settings)
    train(*two_teachers(tmp_path, task, teacher, teacher), *settings, elsewhere(tmp_path, "local"))
    assert read_metrics(tmp_path)[1]["num_turns/max"] > 2
    assert losses(tmp_path) == pytest.approx(losses(tmp_path / "local"), rel=1e-4)
    # One group waits a second for its tool, and the other groups' requests do not wait for it.
    times = [seconds for path, seconds in arrivals if path == COMPLETIONS][-8:]
    assert times[-1] - times[0] > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("loss", [[], TOP_K], ids=["k3", "top_k"])
@pytest.mark.parametrize("larger", ["student", "teacher"])
def test_either_side_may_pad_its_vocabulary_further(tmp_path, tiny_model, larger, loss):
    padded = tf.AutoModelForCausalLM.from_config(architecture("qwen2", vocab_size=640))
    padded.save_pretrained(folder := tmp_path / "padded")
    tf.AutoTokenizer.from_pretrained(tiny_model()).save_pretrained(folder)
    student, teacher = (folder, tiny_model()) if larger == "student" else (tiny_model(), folder)
    task = letter_task(tmp_path, student)
    with stand_in(teacher) as server:
        line = [*two_teachers(tmp_path, task, server, teacher), *loss]
        train(*line, "distillation.requests.outage_timeout_s=0")
    assert all(0 < loss < 3 for loss in losses(tmp_path))
    assert series(read_metrics(tmp_path), "actor/skipped_updates") == [0, 0, 0]
