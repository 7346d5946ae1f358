"""Preference rows, launches on them, and TRL's trainers to compare with."""

import functools
import json
import sys
import warnings
from unittest.mock import patch

import torch

from tests.support.launches import read_metrics, train
from tests.support.peers import PEERS
from tests.support.workers import RecordingWorker

RATE = 3e-3


def pair_rows(count, as_text=False):
    """Short replies are chosen. The prompts are long enough for the prefix tree to share them."""
    rows = []
    for n in range(count):
        prompt = f"Tell me about the number {n}" + "!" * (n % 3)
        chosen, rejected = f" yes {n}", " no" + ", never" * (1 + n % 2)
        if not as_text:
            prompt = [{"role": "user", "content": prompt}]
            chosen = [{"role": "assistant", "content": chosen.strip()}]
            rejected = [{"role": "assistant", "content": rejected.strip()}]
        rows.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
    return rows


def labelled_rows(count):
    return [
        {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"}
        for n, row in enumerate(pair_rows(count))
        for side in ["rejected" if n % 3 == 1 and n > 3 else "chosen"]
    ]


def preference_task(folder, model, rows, entry="dpo"):
    folder.mkdir(exist_ok=True)
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return [
        f"--entry={entry}",
        f"model.path={model}",
        f"data.train_files={folder}/rows.jsonl",
        "data.train_batch_size=4",
        "data.max_length=128",
        f"optim.lr={RATE}",
        "trainer.device=cpu",
        "trainer.launcher=local",
        "trainer.precision=fp32",
        f"trainer.default_local_dir={folder}/run",
    ]


def saving_gradients(file):
    """A worker that appends the gradient of each optimizer step to a file."""

    class SavingWorker(RecordingWorker):
        def _recording(self, role, step):
            record_and_step = super()._recording(role, step)

            def save_and_step(*arguments):
                norm = record_and_step(*arguments)
                if self.rank == 0:
                    torch.save(self.recorded[role], file)
                return norm

            return save_and_step

    return SavingWorker


def tandem_steps(folder, model, rows, entry, *overrides):
    """Return the metrics and the gradient of each step, on the rows in their order."""
    task = preference_task(folder, model, rows, entry)
    worker = saving_gradients(folder / "gradients.pt")
    train(*task, "data.shuffle=false", "trainer.save_freq=0", *overrides, worker_class=worker)
    return list(read_metrics(folder).values()), torch.load(folder / "gradients.pt")


def trl_steps(folder, model, rows, method, **settings):
    """Return the same from TRL's trainer for that method, with Tandem's optimizer settings."""
    sys.path.append(str(PEERS))
    try:
        # KTO's trainer shuffles the rows once.
        in_order = patch("datasets.Dataset.shuffle", lambda rows, **_: rows)
        with warnings.catch_warnings(action="ignore"), in_order:
            return _trl_steps(folder, model, rows, method, settings)
    finally:
        sys.path.remove(str(PEERS))


def _trl_steps(folder, model, rows, method, settings):
    import datasets
    import transformers
    import trl
    from trl.experimental import cpo, orpo

    module = {"CPO": cpo, "ORPO": orpo}.get(method, trl)
    config = getattr(module, f"{method}Config")(
        output_dir=str(folder / "trl"),
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        per_device_train_batch_size=4,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        gradient_checkpointing=False,
        max_grad_norm=0,
        logging_steps=1,
        **settings,
    )
    auto = "AutoModelForSequenceClassification" if method == "Reward" else "AutoModelForCausalLM"
    # TRL leaves a dropout on that is no module of its own.
    load = functools.partial(
        getattr(transformers, auto).from_pretrained, model, attention_dropout=0.0
    )
    network = load()
    has_reference = method in ("DPO", "KTO")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.eos_token
    gradients = []

    class Recorder(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            gradients.append({name: one.grad.clone() for name, one in network.named_parameters()})
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)

    trainer = getattr(module, f"{method}Trainer")(
        model=network,
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        **({"ref_model": load()} if has_reference else {}),
        callbacks=[Recorder()],
        optimizers=(torch.optim.AdamW(network.parameters(), RATE, weight_decay=0.01), None),
    )
    trainer.train()
    return [float(line["loss"]) for line in trainer.state.log_history if "loss" in line], gradients


def gradient_gap(found, expected):
    """The distance between two gradients, relative to the second's norm."""
    assert found.keys() == expected.keys()
    flat = [torch.cat([one[name].flatten() for name in expected]) for one in (found, expected)]
    return float((flat[0] - flat[1]).norm() / flat[1].norm())
