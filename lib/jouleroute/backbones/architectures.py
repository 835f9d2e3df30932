"""Every architecture that runs, as one row that says where transformers keeps its modules."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """Dotted paths to modules. `blocks.Parts` follows them in a loaded model."""

    # From the base model. One that a model lacks, or that is None, is left out of the pass.
    words: str = "embeddings.word_embeddings"
    positions: str | None = "embeddings.position_embeddings"
    types: str | None = "embeddings.token_type_embeddings"
    embedding_norm: str | None = "embeddings.LayerNorm"
    projection: str | None = None
    rotary: str | None = None
    relative: str | None = None  # a table with a row for each bucket of distances
    relative_norm: str | None = None
    final_norm: str | None = None
    layers: str = "encoder.layer"
    # From one layer. Linear modules in one tuple share their input, and run as one product.
    qkv: tuple[str, ...]
    head_norms: tuple[str, ...] = ()  # on each query head and each key head
    mix: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: tuple[str, ...] = ("intermediate.dense",)
    down: str = "output.dense"
    feed_norm: str = "output.LayerNorm"
    # From the sequence classifier: each step from the pooled state to the logits. Here and in
    # `activation`, "@x" is transformers' activation x, or the one that the config's x names.
    classifier: tuple[str, ...]
    activation: str = "@hidden_act"

    causal: bool = False
    pre_norm: bool = False  # norms come before attention and a gated feed-forward, not after
    buckets: str | None = None  # how `relative` enters attention: "bias" or "disentangled"
    pooling: str | None = None  # the config's choice of what the classifier reads
    window: str | None = None  # the config's reach of a sliding layer, to either side
    requires: dict[str, list[Any]] = field(default_factory=dict)  # config.json's values that run
    shaping: tuple[str, ...] = ()  # more settings that change its answers, for the fingerprint


_BERT = Architecture(
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    classifier=("bert.pooler.dense", "@tanh", "classifier"),
)
_ROBERTA = replace(_BERT, classifier=("classifier.dense", "@tanh", "classifier.out_proj"))
_LLAMA = Architecture(
    words="embed_tokens",
    rotary="rotary_emb",
    final_norm="norm",
    layers="layers",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    mix="self_attn.o_proj",
    attention_norm="input_layernorm",
    up=("mlp.gate_proj", "mlp.up_proj"),
    down="mlp.down_proj",
    feed_norm="post_attention_layernorm",
    classifier=("score",),
    causal=True,
    pre_norm=True,
)

ARCHITECTURES = {
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "distilbert": Architecture(
        layers="transformer.layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        mix="attention.out_lin",
        attention_norm="sa_layer_norm",
        up=("ffn.lin1",),
        down="ffn.lin2",
        feed_norm="output_layer_norm",
        classifier=("pre_classifier", "@relu", "classifier"),
        activation="@activation",
    ),
    "electra": replace(
        _BERT,
        projection="embeddings_project",
        classifier=("classifier.dense", "@gelu", "classifier.out_proj"),
    ),
    "mpnet": replace(
        _ROBERTA,
        relative="encoder.relative_attention_bias",
        buckets="bias",
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        mix="attention.attn.o",
        attention_norm="attention.LayerNorm",
    ),
    "deberta-v2": Architecture(  # as DeBERTa-v3 is configured
        relative="encoder.rel_embeddings",
        relative_norm="encoder.LayerNorm",
        buckets="disentangled",
        qkv=("attention.self.query_proj", "attention.self.key_proj", "attention.self.value_proj"),
        classifier=("pooler.dense", "@pooler_hidden_act", "classifier"),
        requires={
            "relative_attention": [True],
            "share_att_key": [True],
            "pos_att_type": ["p2c|c2p", "c2p|p2c", ["p2c", "c2p"], ["c2p", "p2c"]],
            "conv_kernel_size": [None, 0],
        },
        shaping=("position_buckets", "max_relative_positions", "pooler_hidden_act"),
    ),
    "modernbert": Architecture(
        words="embeddings.tok_embeddings",
        embedding_norm="embeddings.norm",
        rotary="rotary_emb",
        final_norm="final_norm",
        layers="layers",
        qkv=("attn.Wqkv",),
        mix="attn.Wo",
        attention_norm="attn_norm",
        up=("mlp.Wi",),
        down="mlp.Wo",
        feed_norm="mlp_norm",
        classifier=("head.dense", "@classifier_activation", "head.norm", "classifier"),
        activation="@hidden_activation",
        pre_norm=True,
        pooling="classifier_pooling",
        window="sliding_window",
        shaping=(
            *("layer_types", "local_attention", "rope_parameters", "norm_eps"),
            *("hidden_activation", "classifier_activation", "classifier_pooling"),
        ),
    ),
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": replace(
        _LLAMA, head_norms=("self_attn.q_norm", "self_attn.k_norm"), shaping=("rope_parameters",)
    ),
}
