"""A tiny model that has learnt just enough to play one episode of a harness.

It runs one of two commands, each as likely as the other, and finishes once it sees a result.
Its attention has a sliding window, so what it learns on short noise holds after any prompt.
"""

import functools
import random
from pydoc_data.topics import topics

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.support.peers import TEMPLATES

QUESTION, RIGHT, WRONG = "What is 123 times 456?", "56088", "56211"
# Neither the question nor a command holds a result, so only the shell can have produced one.
# It is printed many times, since so small a model overlooks a single token.
COMMANDS = {
    result: f"echo $((123 * {factor})) > answer.txt; yes $(cat answer.txt) | head -n 20"
    for result, factor in [(RIGHT, 456), (WRONG, 457)]
}
START, END = "<|im_start|>", "<|im_end|>"
STEPS = 300


@functools.cache
def tokenizer():
    """Qwen2.5's chat template, and a small vocabulary learnt from Python's own manual."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=4000,
        special_tokens=[START, END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    # The results are frequent enough to become one token each.
    backend.train_from_iterator([*topics.values(), *[RIGHT, WRONG] * 1000], trainer)
    backend.add_tokens(["<tool_call>", "</tool_call>"])
    template = (TEMPLATES / "qwen2_5.jinja").read_text()
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=END,
        chat_template=template,
    )


def write_policy(folder, act, finish, window):
    """`act` is the reply that runs COMMAND. A result is seen for `window` tokens."""
    encode = tokenizer().encode
    actions = [encode(act.replace("COMMAND", command) + END) for command in COMMANDS.values()]
    ending = encode(finish + END)

    torch.manual_seed(0)
    model = tf.MistralForCausalLM(architecture(window))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, betas=(0.9, 0.95))
    schedule = tf.get_linear_schedule_with_warmup(optimizer, 10, STEPS)
    rng = random.Random(0)
    for step in range(STEPS):
        # Long contexts are slow, and are needed only to learn to find a result that lies far back.
        is_long = step > STEPS / 3 and step % 2
        loss_of(model, actions, ending, window if is_long else 32, rng).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def architecture(window):
    return tf.MistralConfig(
        vocab_size=len(tokenizer()),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        sliding_window=window,
        max_position_embeddings=32768,
        rope_parameters={"rope_type": "default", "rope_theta": 1e7},
        bos_token_id=None,
        eos_token_id=tokenizer().eos_token_id,
    )


def loss_of(model, actions, ending, length, rng):
    """The loss of each action after noise, and of the ending after noise with a result in it."""
    opening = tokenizer().encode(f"{END}\n{START}assistant\n")
    results = [*tokenizer().encode(RIGHT), *tokenizer().encode(WRONG)]
    # With the same noise before both actions, the model learns no reason to prefer one.
    noise = noise_of([*opening, *actions[0], *ending], length - len(opening), rng)
    lessons = [(noise, action) for action in actions]
    for result in results:
        places = rng.sample(range(len(noise)), rng.randint(6, 20))
        shown = [result if n in places else token for n, token in enumerate(noise)]
        lessons.append((shown, ending))

    longest = max(len(reply) for _, reply in lessons)
    rows = [prompt + opening + reply + [0] * (longest - len(reply)) for prompt, reply in lessons]
    labels = [reply + [-100] * (longest - len(reply)) for _, reply in lessons]
    logits = model(torch.tensor(rows), logits_to_keep=longest + 1).logits[:, :-1]
    losses = torch.nn.functional.cross_entropy(logits.mT, torch.tensor(labels), reduction="none")
    # Only one token decides between acting and ending, and it is the hardest to learn.
    decision = next(n for n, token in enumerate(ending) if token != actions[0][n])
    return losses.mean() + 0.2 * losses[:, decision].mean()


def noise_of(replies, length, rng):
    """Stretches of prose and of the replies' own tokens, as a real prompt has."""
    noise = []
    while len(noise) < length:
        source = rng.choice([prose(), replies])
        start = rng.randrange(len(source))
        noise += source[start : start + rng.randint(1, 16)] * rng.choice([1, 1, 1, 8])
    return noise[:length]


@functools.cache
def prose():
    return tokenizer().encode("".join(topics.values()))
