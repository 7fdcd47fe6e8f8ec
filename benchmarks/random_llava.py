"""Save a model of LLaVA-1.5-7B's shape with random weights, to time a GPU without the real checkpoint."""

from pathlib import Path

import torch
import transformers as tf
import typer
from tokenizers import Tokenizer, models, pre_tokenizers

from hime_core.models.hardware import best_device
from hime_core.objects.vocabulary import coco_vocabulary

_VOCABULARY_SIZE = 32064
_TEMPLATE = "USER: <image>\n{{ messages[0]['content'][-1]['text'] }} ASSISTANT:"


def main(out: Path, depth: int = 32) -> None:
    """A word is a token, so captions are about as long as under Llama's tokeniser."""
    words = [
        "<unk>",
        "<s>",
        "</s>",
        "a",
        *sorted({w for form in coco_vocabulary().forms for w in form.split()} - {"a"}),
    ]
    words += [f"w{index}" for index in range(len(words), _VOCABULARY_SIZE - 1)]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token=words[-1]))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"pad_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = tf.PreTrainedTokenizerFast(
        tokenizer_object=core, extra_special_tokens={"image_token": "<image>"}, **special
    )
    images = tf.CLIPImageProcessor(size={"shortest_edge": 336}, crop_size=336)
    tf.LlavaProcessor(images, tokenizer, 14, "default", _TEMPLATE, num_additional_image_tokens=1).save_pretrained(out)
    text = tf.LlamaConfig(vocab_size=_VOCABULARY_SIZE, num_hidden_layers=depth, pad_token_id=0)
    config = tf.LlavaConfig(text_config=text, image_token_id=tokenizer.image_token_id)
    with best_device():
        model = tf.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.generation_config.suppress_tokens = [tokenizer.eos_token_id, tokenizer.image_token_id]
    model.save_pretrained(out)


if __name__ == "__main__":
    typer.run(main)
