"""`tandem serve` as a process: crashes, signals, and the recipes of Tinker's cookbook."""

import json
import re
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from subprocess import PIPE, STDOUT

import numpy as np
import pytest
import tinker
from huggingface_hub import snapshot_download
from huggingface_hub.constants import HF_HUB_CACHE
from tinker import types
from transformers import AutoTokenizer

from benchmarks.workloads import MODEL as SMOLLM2
from tests.support.hosts import two_hosts
from tests.support.launches import ROOT, read_lines
from tests.support.models import stock_adapted, stock_model, write_chat_model
from tests.support.servers import free_port
from tests.support.tinker_servers import BUILT_IN, QUICK, Command, lesson

pytestmark = pytest.mark.slow
COOKBOOK = Path(sys.prefix, "cookbook")


def after_a_step(client):
    client.forward_backward([lesson()], "cross_entropy")
    client.optim_step(types.AdamParams(learning_rate=0.01))
    return client.forward([lesson()], "cross_entropy").result(60).metrics["loss:sum"]


def test_saved_state_outlives_a_kill_and_the_old_client_is_told(tmp_path, tiny_model):
    line = tmp_path / "server", tiny_model(), *QUICK, BUILT_IN, f"serve.port={free_port()}"
    ask, endless = types.ModelInput.from_ints([5]), types.SamplingParams(stop=[])
    with Command(*line) as first:
        client = first.server.service().create_lora_training_client(first.server.model).result()
        after_a_step(client)
        path = client.save_state("kept").result().path
        expected = after_a_step(client)
        lost = client.save_weights_and_get_sampling_client().result().sample(ask, 256, endless)
        first.process.kill()
    with Command(*line) as second:
        with pytest.raises(tinker.NotFoundError, match=f"has restarted.*{path}"):
            after_a_step(client)
        with pytest.raises(tinker.TinkerError, match="has restarted"):
            lost.result(90)
        assert len(second.server.saved_folders()) == 1
        assert len(list(second.folder.glob("snapshots-*"))) == 1
        service = second.server.service()
        resumed = service.create_training_client_from_state_with_optimizer(path).result()
        assert after_a_step(resumed) == expected

        server = second.server
        running = server.sampling(
            server.sampler(server.open()), num_samples=256, params={"stop": []}
        )
        with ThreadPoolExecutor() as pool:
            told = pool.submit(server.result, running)
            time.sleep(0.5)
            second.process.send_signal(signal.SIGINT)
            assert "stopping" in told.result(60)["error"]
        assert second.process.wait(60) == 130
    log = second.log.read_text()
    assert second.server.key not in log and "Traceback" not in log


ASK_HEALTH = """import sys, urllib.request as web
asked = web.Request(sys.argv[1] + "/api/v1/healthz", headers={"X-API-Key": sys.argv[2]})
print(web.build_opener(web.ProxyHandler({})).open(asked, timeout=20).read())
"""


def test_another_machine_connects_only_if_allowed_and_with_the_key(tmp_path, tiny_model):
    with two_hosts(tmp_path) as (host, other):

        def answer(key):
            line = sys.executable, "-c", ASK_HEALTH, f"http://{host.address}:8000", key
            return other.run(*line, check=False).stdout

        line = tmp_path / "server", tiny_model(), *QUICK, BUILT_IN, "serve.port=8000"
        with Command(*line, host=host) as command:
            assert "Connection refused" in answer(command.server.key)
        with Command(*line, "serve.host=0.0.0.0", host=host) as command:
            assert '"ok"' in answer(command.server.key) and "401" in answer("tml-wrong")
            assert "does not encrypt" in command.log.read_text()


class Cookbook:
    """It runs the cookbook beside a server, on a host that has no route out."""

    def __init__(self, host, server):
        self.host, self.server, self.folder = host, server, server.folder.parent

    def python(self, *arguments):
        variables = {
            "TINKER_BASE_URL": self.server.url,
            "TINKER_API_KEY": self.server.key,
            "PYTHONPATH": str(COOKBOOK),
            "HF_HOME": str(self.folder / "cache"),
            "HF_HUB_CACHE": HF_HUB_CACHE,
        }
        options = {"cwd": self.folder, "env": variables, "stdout": PIPE, "stderr": STDOUT}
        process = self.host.start(sys.executable, *arguments, **options)
        output = process.communicate(timeout=1200)[0]
        assert not process.returncode, output
        return output

    def run(self, recipe, **options):
        """Return a recipe's metrics by step, and its last checkpoint."""
        logs = Path(tempfile.mkdtemp(dir=self.folder), "logs")
        options = {"model_name": self.server.model, "renderer_name": "qwen3_instruct"} | options
        given = [f"{name}={value}" for name, value in options.items()]
        self.python("-m", f"tinker_cookbook.recipes.{recipe}", f"log_path={logs}", *given)
        return read_lines(logs / "metrics.jsonl"), read_lines(logs / "checkpoints.jsonl")[-1]

    def write(self, name, rows):
        """Write a file. A data set's name leads to a folder of that name before the hub."""
        (file := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return file


@contextmanager
def cookbook_on(folder, model, *settings):
    if not COOKBOOK.is_dir():
        pytest.skip("`make test-slow` has not installed tinker-cookbook")
    with two_hosts(folder) as (host, _):
        host.environment["HF_HUB_CACHE"] = HF_HUB_CACHE
        with Command(folder / "server", model, *settings, host=host) as command:
            yield Cookbook(host, command.server)


@pytest.fixture(scope="module")
def cookbook(tmp_path_factory):
    model = write_chat_model(tmp_path_factory.mktemp("model"))
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2048}))
    with cookbook_on(tmp_path_factory.mktemp("cookbook"), model, *QUICK, BUILT_IN) as cookbook:
        yield cookbook


def values(metrics, name):
    return [step[name] for step in metrics if name in step]


def chats(answer, count):
    asked = ({"role": "user", "content": f"Guess number {index}."} for index in range(count))
    return [{"messages": [one, {"role": "assistant", "content": answer}]} for one in asked]


@pytest.fixture(scope="module")
def guesser(cookbook):
    """The metrics and the checkpoint of SFT on one answer."""
    file = cookbook.write("chats.jsonl", chats("Pick: 7.", 160))
    return cookbook.run("chat_sl.train", dataset=file, batch_size=4, learning_rate=0.01)


def test_sft_learns_and_its_download_loads_in_stock_peft(cookbook, guesser):
    metrics, checkpoint = guesser
    losses = values(metrics, "train_mean_nll")
    assert losses[-1] < 0.1 * losses[0]
    download = f"download(tinker_path={checkpoint['sampler_path']!r}, output_dir='adapter')"
    cookbook.python("-c", f"from tinker_cookbook.weights import download; {download}")
    model = stock_adapted(stock_model(cookbook.server.model), cookbook.folder / "adapter")
    tokenizer = AutoTokenizer.from_pretrained(cookbook.server.model)
    asked = tokenizer.apply_chat_template(
        chats("", 1)[0]["messages"][:1], add_generation_prompt=True, return_tensors="pt"
    )
    answer = model.generate(**asked, max_new_tokens=8, do_sample=False)[0, -8:]
    assert tokenizer.decode(answer) == "Pick: 7."


def test_dpo_learns_the_preference(cookbook):
    def pair(index):
        asked = f"\n\nHuman: Is {index} a number?\n\nAssistant: "
        return {"chosen": asked + "Yes.", "rejected": asked + "Never!"}

    cookbook.write("Anthropic/hh-rlhf/train.jsonl", map(pair, range(32)))
    cookbook.write("Anthropic/hh-rlhf/test.jsonl", map(pair, range(1024)))
    metrics, _ = cookbook.run("preference.dpo.train", batch_size=4, max_steps=5, learning_rate=1e-3)
    losses = values(metrics, "dpo_loss")
    assert losses[0] == pytest.approx(np.log(2), abs=1e-3) and losses[-1] < 0.5


def test_distillation_moves_the_student_towards_its_teacher(cookbook, guesser):
    questions = [{"question": f"Guess number {index}."} for index in range(64)]
    cookbook.write("zwhe99/DeepMath-103K/train.jsonl", questions)
    metrics, _ = cookbook.run(
        "distillation.on_policy_distillation",
        teacher_model=cookbook.server.model,
        teacher_checkpoint=guesser[1]["sampler_path"],
        lora_rank=8,
        groups_per_batch=4,
        group_size=64,
        max_tokens=1,
        learning_rate=0.01,
        max_steps=12,
    )
    gaps = values(metrics, "teacher_kl")
    assert np.mean(gaps[-3:]) < 0.9 * np.mean(gaps[:3])


def test_a_game_of_several_turns_runs(cookbook):
    options = {"batch_size": 2, "group_size": 2, "max_tokens": 4, "eval_every": 0, "max_steps": 2}
    metrics, _ = cookbook.run("multiplayer_rl.guess_number.train", **options)
    assert len(turns := values(metrics, "env/all/turns_per_episode")) == 2 and min(turns) > 1
    assert np.abs(values(metrics, "optim/kl_sample_train_v1")).max() < 1e-3


def test_rl_from_a_preference_model_runs(cookbook):
    options = {"batch_size": 2, "group_size": 4, "max_tokens": 8, "eval_every": 0, "max_steps": 2}
    metrics, _ = cookbook.run("preference.shorter.train", **options)
    assert len(values(metrics, "env/all/reward/total")) == 2


def test_asynchronous_rl_runs_on_in_flight_samplers(cookbook):
    options = {"groups_per_batch": 2, "sampling_steps_ahead": 1, "max_steps": 4}
    metrics, _ = cookbook.run("math_rl.train", **options)
    assert len(values(metrics, "env/all/reward/total")) == 4


@pytest.mark.timeout(1800)
def test_the_manuals_example_and_math_rl_learn_with_default_settings(tmp_path):
    try:
        snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    except OSError:
        pytest.skip(f"{SMOLLM2} is neither cached nor within reach")
    with cookbook_on(tmp_path, SMOLLM2, "trainer.device=cpu") as cookbook:
        page = (ROOT / "docs" / "serve.md").read_text()
        example = re.findall(r"(?s)```python\n(.*?)```", page)[0]
        assert "swordfish" in cookbook.python("-c", example)
        options = {"groups_per_batch": 16, "learning_rate": 3e-4, "max_steps": 30}
        metrics, _ = cookbook.run("math_rl.train", **options)
    print(right := values(metrics, "env/all/correct"))
    # The recipe seeds neither the adapter nor the samples, so the rise may wait until step 19.
    assert np.mean(right[-6:]) > np.mean(right[:4]) + 0.08
