"""The architectures of some public models, for benchmarks that need no weights."""

import transformers as tf


def _qwen2(
    hidden: int, inner: int, layers: int, heads: int, shared: int, vocabulary: int, tied: bool
) -> tf.Qwen2Config:
    return tf.Qwen2Config(
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=shared,
        vocab_size=vocabulary,
        tie_word_embeddings=tied,
    )


SHAPES = {
    "tiny": tf.Qwen2Config(
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=320,
        # With smaller weights, an adapter could not move the frozen head's logits far.
        initializer_range=0.05,
    ),
    "tiny experts": tf.Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"],
        hidden_size=256,
        num_hidden_layers=8,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        num_experts=64,
        num_experts_per_tok=4,
        norm_topk_prob=True,
        moe_intermediate_size=64,
        vocab_size=320,
        initializer_range=0.05,
    ),
    "0.5B": _qwen2(896, 4864, 24, 14, 2, 151936, True),
    "0.6B": tf.Qwen3Config(
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        vocab_size=151936,
        tie_word_embeddings=True,
    ),
    "1.5B": _qwen2(1536, 8960, 28, 12, 2, 151936, True),
    "7B": _qwen2(3584, 18944, 28, 28, 4, 152064, False),
    "30B-A3B": tf.Qwen3MoeConfig(
        hidden_size=2048,
        num_hidden_layers=48,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        vocab_size=151936,
    ),
    "gpt-oss-120b": tf.GptOssConfig(num_hidden_layers=36, num_local_experts=128),
}
