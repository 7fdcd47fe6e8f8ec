"""Three-layer models of each family with random weights, saved with a real processor as a user's would be."""

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from hime_core.objects.fluency import VAGUE_WORDS
from hime_core.objects.vocabulary import coco_vocabulary

FAMILIES = ["idefics3", "llava", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"]
WIDTH = 48
VOCABULARY_TEXT = " ".join(
    ["", *coco_vocabulary().categories, *sorted(VAGUE_WORDS), "The image shows a an and yes no Please describe"]
)


def _tokenizer(**special):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=700,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<pad>", "<s>", "</s>"],
        show_progress=False,
    )
    core.train_from_iterator([VOCABULARY_TEXT], trainer)
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>", extra_special_tokens=special
    )


def _template(image):
    return (
        "<s>User:{% for part in messages[0]['content'] %}{% if part['type'] == 'image' %}" + image + "{% else %}"
        "{{ part['text'] }}{% endif %}{% endfor %}\nAssistant:"
    )


def text_config(tokenizer, **extra):
    return {
        "vocab_size": len(tokenizer),
        "hidden_size": WIDTH,
        "intermediate_size": 64,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "initializer_range": 0.15,  # large enough for uneven attention and captions that depend on the photo
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        **extra,
    }


_VIT = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}


def _idefics3():
    tokenizer = _tokenizer(global_image_token="<global-img>")
    images = tf.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = tf.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=_template("<image>"))
    config = tf.Idefics3Config(
        text_config=text_config(tokenizer, model_type="llama"),
        vision_config=_VIT,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    return config, processor


def _llava():
    tokenizer = _tokenizer(image_token="<image>")
    processor = tf.LlavaProcessor(
        tf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_template("<image>"),
    )
    config = tf.LlavaConfig(
        text_config=text_config(tokenizer, model_type="llama", mlp_bias=True),
        vision_config={**_VIT, "model_type": "clip_vision_model"},
        image_token_id=tokenizer.image_token_id,
    )
    return config, processor


def _qwen(config_class, processor_class, video_class, patch, vision, **text):
    tokenizer = _tokenizer(
        image_token="<|image_pad|>",
        video_token="<|video_pad|>",
        vision_start_token="<|vision_start|>",
        vision_end_token="<|vision_end|>",
    )
    processor = processor_class(
        tf.Qwen2VLImageProcessor(patch_size=patch),
        tokenizer,
        video_class(),
        chat_template=_template("<|vision_start|><|image_pad|><|vision_end|>"),
    )
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 2, 2]}
    config = config_class(
        text_config=text_config(tokenizer, rope_parameters=rope, **text),
        vision_config={"depth": 2, "num_heads": 2, "patch_size": patch, **vision},
        **{
            f"{name}_token_id": getattr(tokenizer, f"{name}_token_id")
            for name in ("image", "video", "vision_start", "vision_end")
        },
    )
    return config, processor


def _parts(family):
    tower = {"hidden_size": 16, "intermediate_size": 32, "out_hidden_size": WIDTH}
    if family == "qwen2_vl":
        vision = {"embed_dim": 16, "hidden_size": WIDTH}
        return _qwen(tf.Qwen2VLConfig, tf.Qwen2VLProcessor, tf.Qwen2VLVideoProcessor, 14, vision)
    if family == "qwen2_5_vl":
        vision = {**tower, "fullatt_block_indexes": [1]}
        return _qwen(tf.Qwen2_5_VLConfig, tf.Qwen2_5_VLProcessor, tf.Qwen2VLVideoProcessor, 14, vision)
    if family == "qwen3_vl":
        vision = {**tower, "deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
        return _qwen(tf.Qwen3VLConfig, tf.Qwen3VLProcessor, tf.Qwen3VLVideoProcessor, 16, vision, head_dim=12)
    return _llava() if family == "llava" else _idefics3()


def save_tiny_model(family, folder, seed=0, dtype=torch.float32):
    config, processor = _parts(family)
    torch.manual_seed(seed)
    model = tf.AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("down_proj.bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    # A trained model never writes an image placeholder; a random one has to be kept from it.
    model.generation_config.suppress_tokens = [i for i in processor.tokenizer.added_tokens_decoder if i > 2]
    model.to(dtype).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def save_tiny_detector(folder):
    """A YOLOS that sees a dog in every photo, has doubts about a cat, and rules the rest of COCO out."""
    names = list(coco_vocabulary().categories)
    config = tf.YolosConfig(**{**_VIT, "image_size": [32, 32]}, num_detection_tokens=2, id2label=dict(enumerate(names)))
    model = tf.YolosForObjectDetection(config)
    head = model.class_labels_classifier.layers[-1]
    with torch.no_grad():
        head.weight.zero_()
        head.bias.fill_(-20)
        head.bias[names.index("dog")], head.bias[names.index("cat")] = torch.tensor([0.75, 0.25]).log()
    model.save_pretrained(folder)
    tf.YolosImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return folder


def save_tiny_grounder(folder):
    """An OWL-ViT with random weights, which gives a box for any noun."""
    tokenizer = tf.CLIPTokenizer({"!": 0, "<|startoftext|>": 1, "<|endoftext|>": 2}, [])
    tokenizer.model_max_length = 16
    text = {**_VIT, "vocab_size": 8, "max_position_embeddings": 16}
    vision = {**_VIT, "image_size": 32, "patch_size": 8}
    torch.manual_seed(0)
    model = tf.OwlViTForObjectDetection(tf.OwlViTConfig(text_config=text, vision_config=vision, projection_dim=16))
    for linear in (model.class_head.logit_shift, model.class_head.logit_scale):  # or every score is 0 or 1
        torch.nn.init.zeros_(linear.weight)
    model.save_pretrained(folder)
    tf.OwlViTProcessor(tf.OwlViTImageProcessor(size={"height": 32, "width": 32}), tokenizer).save_pretrained(folder)
    return folder
