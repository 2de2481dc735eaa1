"""Tiny random encoders, written by transformers, with the files that sentence-transformers adds."""

import json
from pathlib import Path

VOCAB_SIZE = 403
MAX_LENGTH = 300  # more than one attention segment, and more than a step's default budget
SPECIALS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]"]
# Neither the width nor a head is a whole number of vectors.
SHAPE = {"hidden_size": 72, "intermediate_size": 100, "num_hidden_layers": 2, "num_attention_heads": 3}


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def write_modules(folder, pooling, *later):
    modules = [("Transformer", ""), ("Pooling", "1_Pooling"), *((name, f"2_{name}") for name in later)]
    write_json(
        folder / "modules.json",
        [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"}
            for index, (name, path) in enumerate(modules)
        ],
    )
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": SHAPE["hidden_size"]} | pooling)


def write_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

    letters = "abcdefghijklmnopqrstuvwxyz.,?"
    pieces = [*SPECIALS, *letters, *(f"##{letter}" for letter in letters)]
    tokenizer = Tokenizer(models.WordPiece({piece: id for id, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "BertTokenizer"})


def write_encoder(folder: Path, family="bert", scores=False, **overrides):
    """Returns the transformers model that was saved."""
    import torch
    import transformers

    sizes = {"max_position_embeddings": MAX_LENGTH, "vocab_size": VOCAB_SIZE, "num_labels": 1}
    if family != "bert":
        sizes |= {"max_position_embeddings": MAX_LENGTH + 2, "type_vocab_size": 1, "layer_norm_eps": 1e-2}
    config = transformers.AutoConfig.for_model(family, pad_token_id=1, **(SHAPE | sizes | overrides))
    torch.manual_seed(0)
    kind = transformers.AutoModelForSequenceClassification if scores else transformers.AutoModel
    model = kind.from_config(config).eval()
    with torch.no_grad():
        # The default leaves biases at zero and norms at one, which would hide their being ignored.
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if name.endswith("LayerNorm.weight") else 0.0, 0.15)
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return model
