"""Wherever an API has a place for an image, the refusal says that the model takes only text."""

import pytest

from tests.api.scripted import CHAT, GENERATE, HELLO, MESSAGES, RESPONSES, TEXT

URL = "data:image/png;base64,AAAA"
CHAT_IMAGE = [{"type": "image_url", "image_url": {"url": URL}}]
INPUT_IMAGE = [{"type": "input_image", "image_url": URL}]
BLOCK = [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


@pytest.mark.parametrize(
    "path, body",
    [
        (CHAT, {"messages": [said("user", CHAT_IMAGE)]}),
        (CHAT, {"messages": [said("system", CHAT_IMAGE), *HELLO]}),
        (CHAT, {"messages": [*HELLO, said("tool", CHAT_IMAGE, tool_call_id="1")]}),
        (TEXT, {"prompt": "a", "image_data": URL}),
        (RESPONSES, {"input": [said("user", INPUT_IMAGE)]}),
        (
            RESPONSES,
            {"input": [{"type": "function_call_output", "call_id": "1", "output": INPUT_IMAGE}]},
        ),
        (MESSAGES, {"messages": [said("user", BLOCK)]}),
        (
            MESSAGES,
            {
                "messages": [
                    said("user", [{"type": "tool_result", "tool_use_id": "1", "content": BLOCK}])
                ]
            },
        ),
        (f"{MESSAGES}/count_tokens", {"messages": [said("user", BLOCK)]}),
        (GENERATE, {"text": "a", "image_data": URL}),
        (GENERATE, {"text": ["a", "b"], "image_data": [None, [URL]]}),
    ],
)
def test_an_image_gets_a_400_that_says_so(client, path, body):
    message = client.refusal(path, **body)["message"]
    assert "image" in message and "takes only text" in message
