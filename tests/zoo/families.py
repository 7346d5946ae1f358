"""The zoo's model families.

Each config has the keys and nesting of the published config.json, in tiny sizes.
"""

from dataclasses import dataclass, field

VOCABULARY = 384
BYTES = 258
"""The ids below this are no special tokens, which stock transformers may take for images."""
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "initializer_range": 0.05,
    "bos_token_id": 0,
    "pad_token_id": None,
}
HEADS = {"head_dim": 32}
THETA = {"rope_theta": 1e6}
QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "norm_topk_prob": True,
}
HYBRID = {
    "num_hidden_layers": 4,
    "full_attention_interval": 4,
    "head_dim": 64,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
SHARED_EXPERT = {"shared_expert_intermediate_size": 32}
QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_heads": 2,
    "out_hidden_size": 128,
}
QWEN_TOWER |= {"num_position_embeddings": 16, "patch_size": 16}
TOWER = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
QWEN_IMAGE_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
QWEN_PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "processor_class": "Qwen3VLProcessor",
    "size": {"shortest_edge": 4096, "longest_edge": 20480},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
QWEN_STOPS = ("<|im_end|>", "<|endoftext|>")
DEEPSEEK_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"
LLAMA = SIZES | {
    "rope_theta": 5e5,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
}


@dataclass(frozen=True)
class Family:
    title: str
    model_type: str
    architecture: str
    config: dict
    template: str
    """The name of its chat template among trl's."""
    stops: tuple
    """The tokens at which it stops. The first is the tokenizer's end of sequence."""
    tool_format: str | None
    tokenizer_class: str = "PreTrainedTokenizerFast"
    tokens: dict = field(default_factory=dict)
    """The config's keys that hold a token's id."""
    tokenizer_settings: dict = field(default_factory=dict)
    processor: dict | None = None
    has_generation_config: bool = True


def qwen(title, model_type, architecture, config, template, tool_format="hermes", **more):
    return Family(
        title,
        model_type,
        architecture,
        config,
        template,
        QWEN_STOPS,
        tool_format,
        "Qwen2Tokenizer",
        **more,
    )


def qwen_vl(title, model_type, architecture, text, is_tied):
    rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [6, 5, 5]}
    text = SIZES | HEADS | THETA | text | {"model_type": f"{model_type}_text", "rope_scaling": rope}
    tower = QWEN_TOWER | {"model_type": model_type, "deepstack_visual_indexes": [0]}
    config = {"text_config": text | {"tie_word_embeddings": is_tied}, "vision_config": tower}
    config |= {"tie_word_embeddings": is_tied}
    return qwen(
        title,
        model_type,
        architecture,
        config,
        "qwen3_vl",
        tokens=QWEN_IMAGE_TOKENS,
        processor=QWEN_PROCESSOR,
    )


def qwen3_5(title, model_type, architecture, text, template, is_tied):
    rope = {
        "rope_type": "default",
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
        "rope_theta": 1e7,
    }
    text = SIZES | HYBRID | text | {"model_type": f"{model_type}_text", "mtp_num_hidden_layers": 1}
    text |= {
        "rope_parameters": rope | {"partial_rotary_factor": 0.25},
        "tie_word_embeddings": is_tied,
    }
    text |= {"layer_types": ["linear_attention"] * 3 + ["full_attention"]}
    tower = QWEN_TOWER | {"model_type": model_type, "deepstack_visual_indexes": []}
    config = {"text_config": text, "vision_config": tower, "tie_word_embeddings": is_tied}
    more = {
        "tokens": QWEN_IMAGE_TOKENS,
        "processor": QWEN_PROCESSOR,
        "has_generation_config": not is_tied,
    }
    return qwen(title, model_type, architecture, config, template, "qwen3_coder", **more)


FAMILIES = {
    "qwen2_5": qwen("Qwen2.5", "qwen2", "Qwen2ForCausalLM", SIZES | THETA, "qwen2_5"),
    "qwen3": qwen(
        "Qwen3",
        "qwen3",
        "Qwen3ForCausalLM",
        SIZES | HEADS | THETA | {"tie_word_embeddings": True},
        "qwen3",
    ),
    "qwen3_moe": qwen(
        "Qwen3-MoE",
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        SIZES | HEADS | THETA | QWEN_EXPERTS,
        "qwen3",
    ),
    "qwen3_vl": qwen_vl(
        "Qwen3-VL", "qwen3_vl", "Qwen3VLForConditionalGeneration", {}, is_tied=True
    ),
    "qwen3_vl_moe": qwen_vl(
        "Qwen3-VL-MoE",
        "qwen3_vl_moe",
        "Qwen3VLMoeForConditionalGeneration",
        QWEN_EXPERTS,
        is_tied=False,
    ),
    "qwen3_5": qwen3_5(
        "Qwen3.5", "qwen3_5", "Qwen3_5ForConditionalGeneration", {}, "qwen3_5_think", is_tied=True
    ),
    "qwen3_5_moe": qwen3_5(
        "Qwen3.5-MoE, Qwen3.6",
        "qwen3_5_moe",
        "Qwen3_5MoeForConditionalGeneration",
        QWEN_EXPERTS | SHARED_EXPERT,
        "qwen3_6",
        is_tied=False,
    ),
    "qwen3_next": qwen(
        "Qwen3-Next",
        "qwen3_next",
        "Qwen3NextForCausalLM",
        SIZES | HYBRID | THETA | QWEN_EXPERTS | SHARED_EXPERT | {"partial_rotary_factor": 0.25},
        "qwen3_instruct_2507",
    ),
    "r1_distill": Family(
        "R1-Distill",
        "llama",
        "LlamaForCausalLM",
        LLAMA,
        "deepseek_r1_distill",
        (DEEPSEEK_END,),
        "deepseek_v3",
        "LlamaTokenizerFast",
    ),
    "llama3": Family(
        "Llama 3",
        "llama",
        "LlamaForCausalLM",
        LLAMA,
        "llama3_1",
        ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
        "llama3_json",
    ),
    "gemma3": Family(
        "Gemma 3",
        "gemma3",
        "Gemma3ForConditionalGeneration",
        {
            "text_config": SIZES
            | HEADS
            | {"model_type": "gemma3_text", "sliding_window": 8, "sliding_window_pattern": 2}
            | {"query_pre_attn_scalar": 32, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
            "vision_config": TOWER
            | {
                "model_type": "siglip_vision_model",
                "image_size": 32,
                "patch_size": 8,
                "vision_use_head": False,
            },
            "mm_tokens_per_image": 4,
        },
        "gemma3",
        ("<eos>", "<end_of_turn>"),
        None,
        "GemmaTokenizer",
        {"boi_token_index": "<start_of_image>", "eoi_token_index": "<end_of_image>"}
        | {"image_token_index": "<image_soft_token>"},
        {
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
            "image_token": "<image_soft_token>",
        },
        {
            "image_processor_type": "Gemma3ImageProcessor",
            "processor_class": "Gemma3Processor",
            "image_seq_length": 4,
        }
        | {"size": {"height": 32, "width": 32}, "image_mean": [0.5] * 3, "image_std": [0.5] * 3},
    ),
    "gemma4": Family(
        "Gemma 4",
        "gemma4",
        "Gemma4ForConditionalGeneration",
        {
            "text_config": SIZES
            | HEADS
            | {
                "model_type": "gemma4_text",
                "num_hidden_layers": 4,
                "num_kv_shared_layers": 2,
                "pad_token_id": 2,
            }
            | {
                "layer_types": ["sliding_attention", "full_attention"] * 2,
                "sliding_window": 8,
                "global_head_dim": 64,
            }
            | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 16}
            | {"final_logit_softcapping": 30.0, "use_double_wide_mlp": True},
            "vision_config": TOWER
            | HEADS
            | {
                "model_type": "gemma4_vision",
                "num_key_value_heads": 2,
                "position_embedding_size": 64,
            },
            "audio_config": None,
            "tie_word_embeddings": True,
        },
        "gemma4",
        ("<eos>", "<turn|>", "<|tool_response>"),
        "gemma4",
        "GemmaTokenizer",
        {
            "image_token_id": "<|image|>",
            "video_token_id": "<|video|>",
            "audio_token_id": "<|audio|>",
        },
    ),
    "gpt_oss": Family(
        "gpt-oss",
        "gpt_oss",
        "GptOssForCausalLM",
        SIZES
        | {
            "head_dim": 64,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "sliding_window": 8,
            "rope_theta": 150000,
        }
        | {
            "layer_types": ["sliding_attention", "full_attention"],
            "swiglu_limit": 7.0,
            "attention_bias": True,
        }
        | {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}}
        | {
            "rope_scaling": {
                "rope_type": "yarn",
                "factor": 32.0,
                "beta_fast": 32.0,
                "beta_slow": 1.0,
            }
            | {"original_max_position_embeddings": 128, "truncate": False}
        },
        "gptoss",
        ("<|return|>", "<|endoftext|>", "<|call|>"),
        "gpt-oss",
    ),
    "glm4_5": Family(
        "GLM-4.5",
        "glm4_moe",
        "Glm4MoeForCausalLM",
        SIZES
        | HEADS
        | THETA
        | {
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "n_shared_experts": 1,
        }
        | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5}
        | {
            "partial_rotary_factor": 0.5,
            "attention_bias": True,
            "use_qk_norm": True,
            "num_nextn_predict_layers": 1,
        },
        "glm4moe",
        ("<|endoftext|>", "<|user|>", "<|observation|>"),
        "glm",
        "PreTrainedTokenizer",
    ),
    "mistral3": Family(
        "Mistral 3",
        "mistral3",
        "Mistral3ForConditionalGeneration",
        {
            "text_config": SIZES
            | HEADS
            | {"model_type": "ministral3", "sliding_window": None, "tie_word_embeddings": False}
            | {
                "rope_parameters": {
                    "rope_type": "yarn",
                    "type": "yarn",
                    "factor": 16.0,
                    "rope_theta": 1e6,
                }
                | {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
                | {"original_max_position_embeddings": 256, "llama_4_scaling_beta": 0.1}
            },
            "vision_config": TOWER
            | HEADS
            | {"model_type": "pixtral", "image_size": 56, "patch_size": 14},
            "tie_word_embeddings": False,
            "quantization_config": {
                "quant_method": "fp8",
                "activation_scheme": "static",
                "weight_block_size": None,
            },
        },
        "mistral_medium_3_5",
        ("</s>",),
        "mistral",
        "TokenizersBackend",
        {"image_token_index": "[IMG]"},
    ),
    "phi4": Family(
        "Phi-4",
        "phi3",
        "Phi3ForCausalLM",
        SIZES | THETA | {"original_max_position_embeddings": 4096},
        "phi4",
        ("<|im_end|>",),
        None,
        "GPT2Tokenizer",
    ),
    "phi4_mini": Family(
        "Phi-4-mini",
        "phi3",
        "Phi3ForCausalLM",
        SIZES
        | {
            "partial_rotary_factor": 0.75,
            "original_max_position_embeddings": 128,
            "tie_word_embeddings": True,
        }
        | {
            "rope_scaling": {
                "type": "longrope",
                "short_factor": [1.0] * 12,
                "long_factor": [*range(1, 49, 4)],
            }
        },
        "phi4_mini",
        ("<|endoftext|>", "<|end|>"),
        None,
        "GPT2Tokenizer",
    ),
}
