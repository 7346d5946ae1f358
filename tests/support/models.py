"""Tiny random models, with a tokenizer of one token per byte."""

import json
import shutil

import torch
import transformers as tf

from benchmarks.random_model import byte_tokenizer

BOS, EOS, VOCABULARY = 0, 1, 320
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "initializer_range": 0.05,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
EXPERTS = {"num_experts_per_tok": 2}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
FAMILIES = {
    "llama": (tf.LlamaConfig, {"tie_word_embeddings": True, "attention_dropout": 0.3}),
    "qwen2": (tf.Qwen2Config, {"tie_word_embeddings": False}),
    "qwen3": (
        tf.Qwen3Config,
        {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    ),
    "qwen3_moe": (tf.Qwen3MoeConfig, {"num_experts": 4, "moe_intermediate_size": 64, **EXPERTS}),
    "mistral": (tf.MistralConfig, {"sliding_window": 4}),
    "mixtral": (tf.MixtralConfig, {"num_local_experts": 4, "intermediate_size": 64, **EXPERTS}),
    "granite": (tf.GraniteConfig, {"logits_scaling": 3.0}),
    "gemma2": (
        tf.Gemma2Config,
        {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "sliding_window": 4},
    ),
    "gpt_oss": (tf.GptOssConfig, {"num_local_experts": 4, "sliding_window": 4, **EXPERTS}),
    "qwen3_5": (tf.Qwen3_5TextConfig, HYBRID),
    "qwen3_5_moe": (
        tf.Qwen3_5MoeTextConfig,
        {
            "num_experts": 8,
            "moe_intermediate_size": 32,
            "shared_expert_intermediate_size": 32,
            **HYBRID,
            **EXPERTS,
        },
    ),
    "glm4_moe": (
        tf.Glm4MoeConfig,
        {
            "n_routed_experts": 8,
            "n_group": 2,
            "moe_intermediate_size": 64,
            "num_hidden_layers": 3,
            **EXPERTS,
        },
    ),
}
CHAT_MARKS = ("<|im_start|>", "<|im_end|>")
# In Qwen3's manner: tools in a system turn, and thinking only in the turns after the last question.
CHAT_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% set is_past = messages[loop.index :] | selectattr('role', 'eq', 'user') | list %}"
    "{{ m.content.split('</think>')[-1] if is_past else m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
UNPACKABLE = ("gemma2",)


def architecture(family, **changes):
    kind, own = FAMILIES[family]
    return kind(**SIZES | own | changes)


def write_model(folder, family, critic=False):
    torch.manual_seed(int(critic))
    if critic:
        model = tf.AutoModel.from_config(architecture(family))
        model.score = torch.nn.Linear(SIZES["hidden_size"], 1)
    else:
        model = tf.AutoModelForCausalLM.from_config(architecture(family))
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # The recurrent state must last long enough for a leak to show.
            parameter.data.uniform_(-4, 0)
        elif name.endswith("_proj_bias"):  # transformers starts the experts' biases at zero.
            parameter.data.normal_(std=0.05)
    model.save_pretrained(folder, max_shard_size="200KB")
    byte_tokenizer().save_pretrained(folder)
    return folder


def write_chat_model(folder, template=CHAT_TEMPLATE):
    """A base model: its template ends a turn with a token that is not yet its end of sequence."""
    byte_tokenizer(template, CHAT_MARKS).save_pretrained(write_model(folder, "llama"))
    return folder


def write_classifier(folder, family="llama", **changes):
    """With a template and token numbers of its own."""
    torch.manual_seed(2)
    if family == "bert":
        config = tf.BertConfig(**SIZES | {"pad_token_id": 0, "num_labels": 1} | changes)
    else:
        config = architecture(family, **{"num_labels": 1} | changes)
    tf.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    byte_tokenizer(
        CHAT_TEMPLATE.replace("<|im_end|>\n{% endfor", "<|im_end|>{% endfor"), CHAT_MARKS
    ).save_pretrained(folder)
    return folder


def write_adapter(folder, model, **settings):
    """By stock peft, and with no zeros in it."""
    import peft

    torch.manual_seed(3)
    config = peft.LoraConfig(
        **{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False}
        | settings
    )
    peft.get_peft_model(stock_model(model), config).save_pretrained(folder)
    return folder


def stock_adapted(model, adapter):
    import peft

    return peft.PeftModel.from_pretrained(model, adapter, is_trainable=True).eval().base_model.model


def stock_model(folder):
    return tf.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", dtype=torch.float32
    ).eval()


def stock_critic(folder):
    from safetensors.torch import load_file

    model = tf.AutoModel.from_pretrained(
        folder, attn_implementation="eager", dtype=torch.float32
    ).eval()
    model.score = torch.nn.Linear(SIZES["hidden_size"], 1)
    stored = {
        name: tensor
        for file in folder.glob("*.safetensors")
        for name, tensor in load_file(file).items()
    }
    model.score.load_state_dict({"weight": stored["score.weight"], "bias": stored["score.bias"]})
    return model


def stopping_often(folder, model):
    """A copy whose turns are short."""
    copy = shutil.copytree(model, folder / "model")
    (copy / "generation_config.json").write_text(
        json.dumps({"eos_token_id": list(range(258, 320))})
    )
    return copy
