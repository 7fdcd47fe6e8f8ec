"""The prompts that `grounded` is taught under. They are many, so that it keeps the manner of reply to any prompt."""

from hime_core.objects.english import is_there

_LONG = [None, None, "Write a detailed description of the scene."]  # None is the profile's own
# The lengths of these two lists share no factor, so that taking both in turn gives every pair.
_REQUESTS = [
    "What is in this picture?",
    "Describe the photo.",
    "Give an overview of what this picture shows.",
    "Describe the scene and the things in it.",
    "Say what the image contains.",
    "What does this image show?",
    "Write a caption for this photograph.",
    "Talk me through this photo.",
    "What things can you find in this scene?",
    "Can you sum up this image?",
    "Which objects are visible?",
    "What do you see here?",
    "Could you describe this picture for me?",
    "What is happening in this photo?",
    "Look at the picture. What can be seen in it?",
    "What do you notice in the image?",
    "I cannot see this picture. What is it of?",
]
_MANNERS = [
    "",
    "Be brief.",
    "",
    "Use a short paragraph.",
    "",
    "Answer in plain words.",
    "Answer in a sentence or two.",
    "Reply with a few sentences.",
    "Answer in two or three sentences.",
    "Answer in full sentences.",
    "Please keep it to several sentences.",
]
_ASKED_ABOUT, _QUESTION_EVERY = ["chair", "person", "table", "cup", "car", "bottle", "dog"], 15
CONSTANTS = {"prompts": [_LONG, _REQUESTS, _MANNERS, _ASKED_ABOUT, _QUESTION_EVERY]}


def long_prompt(photo: int, own: str) -> str:
    return _LONG[photo % len(_LONG)] or own


def short_prompt(photo: int) -> str:
    if photo % _QUESTION_EVERY == _QUESTION_EVERY // 2:
        return is_there(_ASKED_ABOUT[photo % len(_ASKED_ABOUT)])
    return f"{_REQUESTS[photo % len(_REQUESTS)]} {_MANNERS[photo % len(_MANNERS)]}".strip()
