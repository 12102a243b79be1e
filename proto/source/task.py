"""What a model does: it generates, embeds or classifies. The launcher, the router and the shards all read it here."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, cast

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.settings import ModelSettings
from lockstep.proto.source import open_source
from lockstep.proto.source.fields import Fields, with_overrides
from lockstep.proto.source.interface import ModelSource, Module

Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
ScoreActivation = Literal["identity", "sigmoid", "softmax"]

ENCODERS = ("bert", "roberta", "xlm-roberta", "camembert", "mpnet", "distilbert", "modernbert")
GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
MAX_LABELS = 1 << 16
# Each with its key in older files, and in the order in which those join them.
POOLINGS: dict[Pooling, str] = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
# The prompt that Qwen3's rerankers were trained on. Their first releases hold only the template for chats.
QWEN3_RERANKER_TEMPLATE = (
    "{% set said = namespace(system='Given a web search query, retrieve relevant passages that answer the query') %}"
    "{% for message in messages if message.role == 'system' %}{% set said.system = message.content %}{% endfor %}"
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: {{ said.system }}\n<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}"
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)
_SCORE_ACTIVATIONS: dict[str, ScoreActivation] = {"Identity": "identity", "Sigmoid": "sigmoid", "Softmax": "softmax"}


@dataclass(frozen=True)
class Dense:
    """A linear layer on the pooled vector."""

    module: str  # its tensors are `module.linear.weight` and `module.linear.bias`
    inputs: int
    outputs: int
    bias: bool
    activation: str  # the name of its class in torch.nn


@dataclass(frozen=True)
class LayerNorm:
    """On the pooled vector."""

    module: str


@dataclass(frozen=True)
class Normalize:
    """To unit length, where a further layer follows."""


@dataclass(frozen=True, kw_only=True)
class Task:
    kind: Literal["generate", "embed", "classify"] = "generate"
    encoder: bool = False  # an input runs whole in one step, with no KV cache. A decoder's is chunked and cached

    # What the router does to an input.
    prompts: Mapping[str, str] = field(default_factory=dict)  # by name. One goes before the text
    default_prompt: str | None = None  # the name of the one for requests that name none
    include_prompt: bool = True  # else a prompt's tokens are left out of the pooling
    lower_case: bool = False  # before the tokenizer's own normalizer
    max_tokens: int | None = None  # the length that the model's files state. The plan's limit is in `Capacity`
    pad_id: int | None = None  # of a decoder that classifies: dropped from an input's end, as transformers does
    # Inputs go through the chat template: a prompt as `system`, then a text as `user`, or `query` and `document`.
    chat: bool = False
    chat_template: str | None = None  # in place of the model's
    chat_options: Mapping[str, Any] = field(default_factory=dict)  # such as add_generation_prompt

    # What the shards do.
    pooling: tuple[Pooling, ...] = ()  # end to end. Empty: the checkpoint's own classification head, or `answers`
    layers: tuple[Dense | LayerNorm | Normalize, ...] = ()
    answers: tuple[int | str, ...] = ()  # the score is the first token's logit, less the second's if there is one

    # What the router does to a vector.
    normalize: bool = False
    dimensions: int | None = None  # the leading components that are kept by default
    labels: tuple[str, ...] = ()  # one for each score. A model with only one can rerank
    activation: ScoreActivation = "identity"  # from raw scores to scores


def read_task(settings: ModelSettings) -> Task:
    source = open_source(settings.path)
    config = Fields(with_overrides(source.config(), settings.config_overrides))
    architectures = config.items("architectures", str)
    architecture = architectures[0] if architectures else ""
    generates = not architectures or any(each.endswith(GENERATING) for each in architectures)
    encoder = config.values.get("model_type") in ENCODERS
    if generates and not encoder and "architectures" in settings.config_overrides:
        return Task()
    task = Task(kind="embed", encoder=encoder)
    if modules := source.modules():
        task = _from_modules(task, modules, config, Fields(source.pipeline_config(), source=source.where("pipeline")))
    elif config.has("classifier_from_token") or _is_qwen3_reranker(config, settings.model_id):
        task = _answering(task, config)
    elif architecture.endswith("ForSequenceClassification"):
        task = _classifying(task, config)
    elif generates and not encoder:
        return Task()
    elif not architecture or _has_no_head(architecture, config):
        task = replace(task, pooling=("mean" if encoder else "lasttoken",))
    else:
        raise StartupError(
            f"the architecture {architecture!r} is not supported yet; choose a model that generates text, embeds it "
            "or classifies whole sequences"
        )
    if task.pooling and not encoder and config.child("auto_map").has("AutoModel"):
        raise StartupError(
            "the model embeds with code of its own (auto_map), which often attends both ways and is not supported yet; "
            "to serve it as transformers' own decoder, pass --config-override auto_map=null"
        )
    stated = source.tokenizer_config(None).get("model_max_length")
    # transformers writes 1e30 for a tokenizer with no limit.
    known = int(stated) if isinstance(stated, int | float) and 1 <= stated < 2**31 else None
    return replace(task, max_tokens=task.max_tokens or known)


def answer_ids(task: Task, source: ModelSource) -> tuple[int, ...]:
    """A plan may be made before the tokenizer is there, and any ids do for it."""
    if all(isinstance(each, int) for each in task.answers):
        return cast(tuple[int, ...], task.answers)
    if not source.has("tokenizer"):
        return tuple(range(len(task.answers)))
    tokenizer = json.loads(source.tokenizer())
    vocabulary = tokenizer["model"]["vocab"]
    ids = vocabulary if isinstance(vocabulary, dict) else {piece: i for i, (piece, _) in enumerate(vocabulary)}
    ids |= {token["content"]: token["id"] for token in tokenizer.get("added_tokens", ())}
    if missing := [each for each in task.answers if each not in ids]:
        raise StartupError(f"the tokenizer has no token {missing[0]!r} to score; correct classifier_from_token")
    return tuple(ids[each] for each in task.answers)


def _has_no_head(architecture: str, config: Fields) -> bool:
    """Or only one for pre-training. Classes such as `Qwen2ForRewardModel` are their makers' own."""
    name, kind = (re.sub(r"[-_]|text", "", each.lower()) for each in (architecture, config.text("model_type")))
    return name.removeprefix(kind) in ("model", "formaskedlm", "forpretraining")


def _is_qwen3_reranker(config: Fields, model_id: str) -> bool:
    """Nothing but their names tells their first releases from models that generate."""
    named = "qwen3-reranker" in model_id.rstrip("/").rpartition("/")[2].lower()
    return named and config.values.get("architectures") == ["Qwen3ForCausalLM"]


def _answering(task: Task, config: Fields) -> Task:
    tokens = config.items("classifier_from_token", str) or ["no", "yes"]
    if len(tokens) > 2 or task.encoder:
        raise config.invalid("classifier_from_token", 'the two tokens of a decoder, such as ["no", "yes"]')
    template = QWEN3_RERANKER_TEMPLATE if config.values.get("model_type") == "qwen3" else None
    return replace(_scoring(task, config, 1), answers=tuple(tokens[::-1]), chat=True, chat_template=template)


def _classifying(task: Task, config: Fields) -> Task:
    names = config.child("id2label")
    count = len(names.values) or config.integer("num_labels", 2, maximum=MAX_LABELS)
    labels = tuple(names.text(str(index)) for index in range(len(names.values)))
    task = _scoring(task, config, count)
    pad_id = (config.child("text_config").values or config.values).get("pad_token_id")
    return replace(
        task, labels=labels or task.labels, pad_id=None if task.encoder or type(pad_id) is not int else pad_id
    )


def _scoring(task: Task, config: Fields, count: int) -> Task:
    """As sentence-transformers' CrossEncoder has it for one label, and transformers' pipeline for several."""
    problem = config.text("problem_type", "")
    usual: ScoreActivation = "sigmoid" if count == 1 or problem == "multi_label_classification" else "softmax"
    activation = _score_activation(config, "sbert_ce_default_activation_function", count)
    activation = _score_activation(config.child("sentence_transformers"), "activation_fn", count) or activation
    activation = activation or ("identity" if problem == "regression" and count > 1 else usual)
    return replace(task, kind="classify", labels=tuple(f"LABEL_{i}" for i in range(count)), activation=activation)


def _score_activation(config: Fields, key: str, count: int) -> ScoreActivation | None:
    """CrossEncoder saves the identity for any model of several labels, and leaves the softmax to its caller."""
    if not config.has(key):
        return None
    if not (found := _SCORE_ACTIVATIONS.get(_torch_class(config, key))):
        raise config.invalid(key, f"one of torch.nn's {', '.join(_SCORE_ACTIVATIONS)}")
    return None if found == "identity" and count > 1 else found


def _torch_class(config: Fields, key: str, default: str | None = None) -> str:
    path = config.text(key, default)
    return path.rpartition(".")[2] if path.startswith("torch.") else path


def _from_modules(task: Task, modules: list[Module], config: Fields, pipeline: Fields) -> Task:
    """sentence-transformers' modules: the transformer, and what follows it."""
    first, rest = modules[0], [each for each in modules[1:] if each.kind != "Dropout"]
    _require(pipeline, "model_type", "SentenceTransformer", "CrossEncoder")
    if first.kind != "Transformer" or first.path:
        raise _unsupported(first, "as the first module" if first.kind != "Transformer" else "in a folder of its own")
    task, own = _with_text_settings(task, first.fields, pipeline), first.fields
    if own.text("transformer_task", "") == "sequence-classification" and not rest:
        task = _classifying(task, config)
    elif [each.kind for each in rest] == ["LogitScore"] and not task.encoder:
        score = rest[0].fields
        keys = ["true_token_id", *["false_token_id"] * score.has("false_token_id")]
        task = replace(_scoring(task, config, 1), answers=tuple(score.integer(key, minimum=0) for key in keys))
    elif rest and rest[0].kind == "Pooling":
        _require(own, "transformer_task", "feature-extraction")
        task = _with_layers(_with_pooling(task, rest[0].fields), rest[1:], config)
    else:
        raise _unsupported(rest[0], "after the transformer") if rest else _unsupported(first, "with no Pooling")
    if task.kind == "classify":
        activation = _score_activation(pipeline, "activation_fn", len(task.labels))
        return replace(task, activation=activation or task.activation)
    return replace(task, dimensions=pipeline.integer("truncate_dim") if pipeline.has("truncate_dim") else None)


def _with_text_settings(task: Task, own: Fields, pipeline: Fields) -> Task:
    for key in ("query_length", "document_length", "query_expansion", "tokenizer_name_or_path"):
        _require(own, key, None)
    for key in ("model_args", "model_kwargs", "config_args", "config_kwargs"):
        _allow_only(own.child(key), "trust_remote_code", "attn_implementation", "dtype", "torch_dtype")
    processing, modalities = own.child("processing_kwargs"), own.child("modality_config")
    _allow_only(processing, "chat_template", "text", "common", "image", "audio", "video")
    limit = own.integer("max_seq_length") if own.has("max_seq_length") else None
    for options in map(own.child, ("tokenizer_args", "processor_kwargs")):
        _allow_only(options, "trust_remote_code", "padding_side", "model_max_length")
        limit = options.integer("model_max_length") if options.has("model_max_length") else limit
    for options in map(processing.child, ("common", "text")):
        _allow_only(options, "max_length", "padding", "truncation", "return_tensors", "pad_to_multiple_of")
        limit = options.integer("max_length") if options.has("max_length") else limit
    for modality in map(modalities.child, ("text", "message")):
        _require(modality, "method", "forward")
        _require(modality, "method_output_name", "last_hidden_state", "logits")
    named = pipeline.child("prompts")
    prompts = {name: named.text(name, "") for name in named.values}
    default = pipeline.text("default_prompt_name", "") or None
    if default and default not in prompts:
        raise pipeline.invalid("default_prompt_name", "the name of one of its prompts")
    return replace(
        task,
        prompts=prompts,
        default_prompt=default,
        lower_case=own.flag("do_lower_case"),
        max_tokens=limit,
        chat=modalities.has("message"),
        chat_options=processing.child("chat_template").values,
    )


def _with_pooling(task: Task, config: Fields) -> Task:
    modes: Any = config.values.get("pooling_mode") or [mode for mode, key in POOLINGS.items() if config.flag(key)]
    modes = tuple(modes or ["mean"]) if isinstance(modes, list) else (modes,)
    if not all(isinstance(mode, str) and mode in POOLINGS for mode in modes):
        raise config.invalid("pooling_mode", f"among {', '.join(POOLINGS)}")
    if not task.encoder and modes != ("lasttoken",):
        raise StartupError(
            f"the model pools a decoder by {' and '.join(modes)}, which is not supported yet; "
            "choose an encoder, or a decoder that is pooled at its last token"
        )
    return replace(task, pooling=modes, include_prompt=config.flag("include_prompt", True))


def _with_layers(task: Task, modules: list[Module], config: Fields) -> Task:
    layers: list[Dense | LayerNorm | Normalize] = []
    for module in modules:
        own = module.fields
        _require(own, "module_input_name", "sentence_embedding")
        scores = module is modules[-1] and module.kind == "Dense" and own.text("module_output_name", "") == "scores"
        _require(own, "module_output_name", "scores" if scores else "sentence_embedding")
        match module.kind:
            case "Dense":
                _require(own, "use_residual", False)
                sizes = own.integer("in_features"), own.integer("out_features", maximum=MAX_LABELS)
                activation = _torch_class(own, "activation_function", "Tanh")
                layers.append(Dense(module.path, *sizes, own.flag("bias", True), activation))
                task = _scoring(task, config, sizes[1]) if scores else task
            case "LayerNorm":
                layers.append(LayerNorm(module.path))
            case "Normalize" if module is modules[-1]:
                task = replace(task, normalize=True)
            case "Normalize":
                layers.append(Normalize())
            case _:
                raise _unsupported(module, "after the pooling")
    return replace(task, layers=tuple(layers))


def _require(config: Fields, key: str, *served: object) -> None:
    if config.has(key) and config.values[key] not in served:
        raise config.unsupported(key)


def _allow_only(config: Fields, *keys: str) -> None:
    for key in sorted(config.values.keys() - keys):
        _require(config, key)


def _unsupported(module: Module, where: str) -> StartupError:
    return StartupError(
        f"modules.json has {module.kind} {where}, which is not supported yet; choose a model whose modules are "
        "Transformer and Pooling, then any of Dense, LayerNorm and Normalize"
    )
