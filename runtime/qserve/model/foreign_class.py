"""Finding the transformers class and config of a checkpoint that no row of the table fits."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from logging import CRITICAL
from pathlib import Path
from typing import Any

import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto import modeling_auto

from qserve_core import CheckpointError, QServeError

from .config import MAX_SIZE, section, size
from .spec import MAX_LAYERS, UnknownArchitectureError, class_name, describe_architecture

UNSTATED_CONTEXT = 8192  # for models with no limit of their own
_CLASS_TABLES = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
_LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers")
# Through these a config could have transformers fetch code or kernels, or load the weights in its own way.
_DROPPED_KEYS = ("auto_map", "quantization_config", "fusion_config", "attn_implementation", "experts_implementation")


@contextmanager
def reported(name: str) -> Iterator[None]:
    """Silence transformers, and turn whatever it raises into one line."""
    logging, bars = transformers.logging, transformers.logging.is_progress_bar_enabled()
    verbosity = logging.get_verbosity()
    logging.set_verbosity(CRITICAL)
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        yield
    except QServeError:
        raise
    except Exception as error:  # a model's code can raise anything
        reason = " ".join(str(error).split())
        raise CheckpointError(f"transformers cannot run {name}: {type(error).__name__}: {reason:.500}") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()  # type: ignore[no-untyped-call]


def find_class(folder: Path, settings: Mapping[str, Any], trust_remote_code: bool) -> tuple[Any, Any]:
    """The model class and its config. A class of transformers fits only if the model type and the name both agree."""
    described, model_type, name = describe_architecture(settings), str(settings.get("model_type")), class_name(settings)
    known = (table[model_type] for table in _CLASS_TABLES if model_type in table)
    builtin = next((own for own in known if (name or own).lower() == own.lower()), None)
    code = section(settings, "auto_map")
    with reported(described):
        if trust_remote_code and "AutoModelForCausalLM" in code:
            model_class: Any = get_class_from_dynamic_module(code["AutoModelForCausalLM"], folder)
            own_config = "AutoConfig" in code and get_class_from_dynamic_module(code["AutoConfig"], folder)
            config_class: Any = own_config or model_class.config_class
        elif builtin:
            model_class, config_class = getattr(transformers, builtin), transformers.CONFIG_MAPPING[model_type]
        else:
            advice = "; it comes with code of its own, which --trust-remote-code would run" if code else ""
            raise UnknownArchitectureError(
                f"{described} is not a text generator that qserve or transformers {transformers.__version__} knows"
                + advice
            )
        config = config_class.from_dict(_cleaned(settings))
    masked = model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", True)
    if config.is_encoder_decoder or masked:
        raise UnknownArchitectureError(f"{described} is or has an encoder, and qserve runs decoders only")
    return model_class, config


def longest_context(config: Any) -> int:
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # past it, transformers would mix the two sets of factors
        return size(rope, "original_max_position_embeddings")
    if text.model_type == "moshi" and text.sliding_window:  # past it, its cache forgets what its mask lets it see
        return min(size(text.to_dict(), key) for key in ("sliding_window", "max_position_embeddings"))
    limits = (getattr(text, key, None) for key in ("max_position_embeddings", "max_seq_len", "seq_length"))
    return min(next((limit for limit in limits if type(limit) is int and limit > 0), UNSTATED_CONTEXT), MAX_SIZE)


def _cleaned(value: Any) -> Any:
    if isinstance(value, list):
        return [_cleaned(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    if value.keys() == {"__float__"}:  # how transformers writes infinity
        return float(value["__float__"])
    for key in _LAYER_COUNTS:
        if type(value.get(key)) is int and value[key] > 0:
            size(value, key, limit=MAX_LAYERS)
    return {key: _cleaned(item) for key, item in value.items() if not any(word in key for word in _DROPPED_KEYS)}
