"""The parts of a call that change nothing in its picture."""

from .call import Call
from .text import unread_syntax


def unapplied(call: Call, guided: bool, steered: bool) -> dict[str, str]:
    """A warning for each kind. steered: whether the pipeline has a ControlNet."""
    given = (call.prompt, call.prompt_2, call.negative_prompt, call.negative_prompt_2)
    texts = [text for each in given for text in ([each] if isinstance(each, str) else each or ())]
    idle = {  # each with what it needs
        "the negative prompt": (call.negative_prompt and not guided, "guidance, by a UNet that is not distilled"),
        "--guidance-rescale": (call.guidance_rescale and not guided, "guidance"),
        "--strength": (call.strength is not None and call.image is None and not call.two_pass, "--init-image"),
        "controlnet_conditioning_scale": (call.controlnet_conditioning_scale and not steered, "a ControlNet"),
    }
    found = unread_syntax(texts, call.prompt_weights)
    return found | {name: f"{name} is not applied: it needs {need}" for name, (unused, need) in idle.items() if unused}
