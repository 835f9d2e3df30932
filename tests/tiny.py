"""Tiny models of the real architectures, saved in the real formats, and data for them to learn."""

import csv
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from jouleroute.files import BUNDLED

SAMPLE = BUNDLED / "data" / "sample"
ENCODERS = ["bert", "roberta", "xlm-roberta", "camembert", "distilbert"]
ENCODERS += ["electra", "mpnet", "deberta-v2", "modernbert"]
DECODERS = ["llama", "qwen2", "qwen3"]
# What sets an architecture apart, at a size that short texts reach.
QUIRKS = {
    "electra": {"embedding_size": 16},
    "deberta-v2": {
        "relative_attention": True,
        "share_att_key": True,
        "position_biased_input": False,
        "pos_att_type": "p2c|c2p",
        "norm_rel_ebd": "layer_norm",
        "position_buckets": 16,
        "pooler_hidden_size": 32,
    },
    "modernbert": {
        "local_attention": 8,
        "classifier_pooling": "mean",
        "cls_token_id": 0,
        "sep_token_id": 2,
    },
    "qwen3": {"head_dim": 16},
}
DEPTH = 4
PROMPT = "Say what this is about.\nRequest: {text}\nIntent:"
CHAT_TEMPLATE = (
    "<s>system\nYou are helpful.</s>\n{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
TOPICS = {
    "billing": "charge invoice refund payment fee",
    "film": "actor scene plot director ending",
    "travel": "hotel flight beach train room",
}


def sentences(count):
    return (SAMPLE / "sentiment_unlabelled.txt").read_text().splitlines()[:count]


def tickets(count, labels=tuple(TOPICS)):
    """(text, label) rows. Some are plain and some mostly filler, so that exits vary.

    No two differ only in their number, which would make them one observation.
    """
    chance, rows, seen = random.Random(0), [], set()
    filler = ["the", "was", "and", "my", "very", "not", "it", "of", "a", "that", "with", "for"]
    for number in range(count):
        topic = list(TOPICS.values())[number % len(labels) % len(TOPICS)].split()
        words = chance.choices(topic, k=chance.randint(1, 6))
        words += chance.choices(filler, k=chance.randint(0, 6))
        chance.shuffle(words)
        while "".join(words) in seen:
            words.append(filler[(number + len(words)) % len(filler)])
        seen.add("".join(words))
        rows.append((" ".join([*words, str(number)]), labels[number % len(labels)]))
    return rows


def word(number):
    """A different word for each number, for texts that must not count as related."""
    return "".join("abcdefghij"[int(digit)] for digit in str(number))


def write_csv(path, rows, header=("text", "label")):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return str(path)


def tokenizer(kind):
    """Byte-level BPE, so that a leading space merges into a word as it does in real decoders."""
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=900,
        special_tokens=["<s>", "<pad>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    inner.train_from_iterator([*sentences(100), *(text for text, _ in tickets(300))], trainer)
    single = "<s> $A </s>" if kind in ENCODERS else "<s> $A"
    typed = kind in ("bert", "electra", "deberta-v2")
    pair = f"{single} $B:1 </s>:1" if typed else f"{single} </s> $B" + " </s>" * (kind in ENCODERS)
    inner.post_processor = processors.TemplateProcessing(
        single, pair, special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        bos_token="<s>",
        pad_token="<pad>",
        eos_token="</s>",
        model_input_names=["input_ids", *["token_type_ids"] * typed, "attention_mask"],
        chat_template=CHAT_TEMPLATE if kind in DECODERS else None,
    )


def build(kind, classes=None, seed=0, depth=DEPTH, **options):
    shape = {"hidden_size": 32, "num_hidden_layers": depth, "num_attention_heads": 4}
    shape |= {"hidden_dim": 64} if kind == "distilbert" else {"intermediate_size": 64}
    if kind in DECODERS:
        shape["num_key_value_heads"] = 2
    shape |= QUIRKS.get(kind, {})
    if classes:
        options["id2label"] = dict(enumerate(classes))
    tokens = {"vocab_size": 910, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(
        kind, max_position_embeddings=130, initializer_range=0.1, **tokens | shape | options
    )
    torch.manual_seed(seed)
    maker = transformers.AutoModelForCausalLM if kind in DECODERS else transformers.AutoModel
    maker = transformers.AutoModelForSequenceClassification if classes else maker
    model = maker.from_config(config).eval()
    with torch.no_grad():  # biases start at 0 and norms at 1, which would hide a forgotten one
        for name, weight in model.named_parameters():
            if weight.ndim == 1 and "classifier" not in name:
                weight += 0.1 * torch.randn_like(weight)
    return model


def save(folder, kind, classes=None, **options):
    build(kind, classes, **options).save_pretrained(folder)
    tokenizer(kind).save_pretrained(folder)
    return str(folder)


def save_trained(folder, classes, rows, steps=25, rate=5e-3):
    """A BERT fine-tuned for a moment on (text, class index) rows, in the older .bin format."""
    model, encode = build("bert", classes), tokenizer("bert")
    batch = encode([text for text, _ in rows], padding=True, return_tensors="pt")
    labels, optimiser = (
        torch.tensor([label for _, label in rows]),
        torch.optim.Adam(model.parameters(), rate),
    )
    for _ in range(steps):
        optimiser.zero_grad()
        model(batch.input_ids, batch.attention_mask, labels=labels).loss.backward()
        optimiser.step()
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    encode.save_pretrained(folder)
    return str(folder)
