"""Conversations, against the text that transformers makes of them."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

import microscale as ms
from support import LLAMA, dense_model

MESSAGES = [{"role": "user", "content": "When is high water? " * 9}]
TOOLS = [
    {"name": "marée 🌊", "days": [1, 2.5, None, True], "empty": {}, "a": {"z": [], "b": "<'>"}}
]


@pytest.mark.parametrize(
    "start, tools",
    [
        ("{{ tools is iterable }} {{ tools is none }} {{ documents is none }} {{ tools }}", None),
        ("{{ tools is sequence }} {{ tools is mapping }} {{ missing is iterable }}", None),
        ("{{ tools | tojson }} {{ tools | tojson(indent=3) }}", TOOLS),
        ("{{ tools | tojson(separators=(',', ':'), sort_keys=true, ensure_ascii=true) }}", TOOLS),
        ("{{ tools[0].days | string }} {{ tools[0].a }} {{ tools[0].days[3] | string }}", TOOLS),
        ("{{ tools[0].name is sequence }} {{ tools[0] is sequence }} {{ 1 is iterable }}", TOOLS),
    ],
)
def test_a_template_renders_as_in_transformers(tmp_path, start, tools):
    model = shutil.copytree(LLAMA, tmp_path / "model")
    (model / "chat_template.jinja").write_text(start + "{{ messages[0].content }}")
    tokenizer = AutoTokenizer.from_pretrained(model)
    text = tokenizer.apply_chat_template(MESSAGES, tools=tools, tokenize=False)
    (tmp_path / "chat.txt").write_text(text, encoding="utf-8")
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": MESSAGES, "tools": tools}))
    length = len(tokenizer.encode(text, add_special_tokens=False))
    found, expected = (
        ms.evaluate(model, model, text=tmp_path / name, windows=1, window_len=length).ppl
        for name in ["chat.jsonl", "chat.txt"]
    )
    assert found == expected, text


def test_the_first_token_of_an_answer_is_predicted_as_in_transformers(tmp_path):
    model, out = shutil.copytree(LLAMA, tmp_path / "model"), tmp_path / "out"
    template = "{{ messages[0].content }}{% if add_generation_prompt %} At {% endif %}"
    (model / "chat_template.jinja").write_text(template)
    ms.quantize_checkpoint(model, tmp_path / "packed", "mxfp4")
    ms.dequantize_checkpoint(tmp_path / "packed", out, dtype="f32")
    prompt = AutoTokenizer.from_pretrained(model).apply_chat_template(
        MESSAGES, add_generation_prompt=True, return_tensors="pt"
    )["input_ids"]
    p, q = (dense_model(m)(prompt).logits[0, -1].detach().log_softmax(-1) for m in [model, out])
    found = ms.evaluate(model, out, prompts=[MESSAGES[0]["content"]], window_len=prompt.numel() + 1)
    assert found.kl == pytest.approx(float((p.exp() * (p - q)).sum()), rel=1e-3)
    assert (found.predictions, found.answers.count) == (1, 1)
