"""Defaults and limits shared by the Python interface, the command line and the app."""

MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
DETECTOR = "facebook/detr-resnet-50"
PROMPT = "Please describe this image in detail."
NEW_TOKENS = 64
RANK = 32  # directions that a profile keeps for each layer
MAX_HEADS = 256  # of one layer
MAX_HEAD_CHANNELS = 1024
BINS = 100  # of the attention histograms behind HIS
BATCH_SIZE = 160  # beyond this, a larger batch gains little and an interruption loses more
TIMED_PHOTOS = 8  # for what each arm of a table costs
TUNING_PHOTOS = 48  # for the arms of a table

MAX_NEW_TOKENS = 4096
MAX_BEAMS = 16
MAX_PROMPT_CHARACTERS = 4000
MAX_PROMPT_TOKENS = 2048
MAX_CAPTION_CHARACTERS = 10_000  # of a text to check
MAX_PAIR_CHARACTERS = 4000  # of each caption
MAX_PAIR_TOKENS = 1024  # its attention map grows with the square of this
MAX_FILE_MB = 512  # of text, once unpacked; COCO's largest annotation file has 470
MAX_PIXELS = 120_000_000
MAX_UPLOAD_MB = 100
MAX_QUEUE = 64
UPLOAD_LIFETIME_SECONDS = 3600
