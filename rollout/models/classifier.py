"""Turn a language model into a sequence classifier with one output, as transformers knows them."""

from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

HEAD = "score"
"""The name of the layer that gives a decoder's score."""
ONE_OUTPUT = {"id2label": {0: "LABEL_0"}, "label2id": {"LABEL_0": 0}}


def is_classifier(architecture: Any) -> bool:
    """Return whether a config is that of a stored sequence classifier."""
    classes = architecture.architectures or ()
    return any(name.endswith("ForSequenceClassification") for name in classes)


def classifier_settings(architecture: Any) -> dict[str, Any]:
    """Return the values that a language model's config.json needs to be a classifier's."""
    name = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(architecture.model_type)
    if not name and (remote := getattr(architecture, "auto_map", None)):
        name = remote.get("AutoModelForSequenceClassification", "").rpartition(".")[2]
    return ONE_OUTPUT | {"architectures": [name] if name else None}


def padding_id(tokenizer: Any) -> int | None:
    """Return the token that a classifier skips at a row's end. TRL chooses the same."""
    return tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
