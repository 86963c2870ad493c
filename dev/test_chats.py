"""Chats, from records and templates to a model that answers."""

import json
import os
from pathlib import Path

import pytest
from conftest import MICRO, ok, refused, run, write_pairs
from test_reading import edited, tokens, write
from test_records import lines

import data
import launch

TEMPLATE = """{{ bos_token }}{% for turn in messages %}
{% if turn.content == 'fail' %}{{ raise_exception('No\\nfailing') }}{% endif %}
<s>{{ turn.role }} {{ turn.content }}<|endoftext|>{% endfor %}
{% if add_generation_prompt %}<s>assistant {% endif %}"""
START, END = 261, 260


def chat(*contents, roles=("user", "assistant")):
    return [{"role": roles[n % len(roles)], "content": text} for n, text in enumerate(contents)]


@pytest.fixture
def folder(tokenizer_file):
    pytest.importorskip("jinja2")
    (end,) = json.loads(Path(tokenizer_file).read_text())["added_tokens"]
    folder = edited(tokenizer_file, added_tokens=[end, end | {"id": START, "content": "<s>"}])
    settings = {"chat_template": TEMPLATE, "bos_token": {"content": "<s>"}}
    write("model/tokenizer_config.json", json.dumps(settings))
    return folder


def test_the_templates_tokens_are_tokens_and_a_messages_stay_text(folder):
    tokenizer = data.load_tokenizer(folder)
    turns = chat("a<|endoftext|><s>", "b", "", "yes", "never answered")
    write("a.jsonl", lines([{"messages": turns}]))
    want = [START]
    for text in "user a<|endoftext|><s>", "assistant b", "user ":
        want += [START, *tokenizer.encode(text), END]
    want += [START, *tokenizer.encode("assistant ")]
    assert (want.count(START), want.count(END)) == (5, 3)
    assert data.chat_canvas(turns[:3], tokenizer, 262) == want
    assert data.chat_canvas(turns[:3], data.stored_tokenizer(tokenizer.stored()), 262) == want
    assert tokens("a.jsonl", tokenizer=tokenizer) == [*want, 262, *tokenizer.encode("yes")]

    write("model/chat_template.jinja", "<s>{{ messages | length }}")  # this file goes first
    assert data.chat_canvas("a", data.load_tokenizer(folder), 262) == [
        START,
        *tokenizer.encode("1"),
    ]


@pytest.mark.parametrize(
    "turns, naming",
    [
        (chat("a"), "no assistant turn"),
        ([], "no assistant turn"),
        (chat("a", "b", roles=["tool", "assistant"]), "unknown role 'tool'"),
        (chat([{"type": "image"}], "b"), "not text"),
        (chat("a", None), "not text"),
        ("a", "no list of turns"),
        (chat("fail", "b"), "No failing"),
    ],
)
def test_a_bad_chat_gets_one_line_with_its_place(folder, turns, naming):
    write("a.jsonl", lines([{"messages": chat("a", "b")}, {"messages": turns}]))
    refused(MICRO, "--data a.jsonl --tokenizer", folder, naming=["a.jsonl, line 2", naming])


@pytest.mark.parametrize("template", ["{{ ''.__class__.__mro__ }}", "{{ messages.pop() }}", "{% x"])
def test_a_template_runs_in_the_sandbox(folder, template):
    write("model/chat_template.jinja", template)
    with pytest.raises(data.InputError, match="chat template"):
        data.chat_canvas("a", data.load_tokenizer(folder), 262)


def test_a_model_learns_chats_and_answers_a_plain_prompt(folder):
    write("model/chat_template.jinja", "{{ messages[-1].content }}<s>")
    words = write_pairs("unused.jsonl", 2000)
    write("a.jsonl", lines({"messages": chat(word, word[0].upper() * 2)} for word in words))
    sizes = "--dim 32 --head_dim 16 --batch_size 16 --adamw_lr 0.01 --total_steps 250"
    ok(MICRO, sizes, "--data a.jsonl --checkpoint_dir a --tokenizer", folder)
    ok("--mode export --checkpoint a --out a.safetensors")
    os.rename(folder, "gone")
    for name in "a", "a.safetensors":
        flags = "--mode sample --device cpu --temperature 0 --prompt cafe --checkpoint"
        assert ok(flags, name)["answers"] == ["CC"]

    write("new.jsonl", lines([{"messages": chat("bad", "hidden")}, {"messages": chat("face")}]))
    asked = ok("--mode sample --device cpu --temperature 0 --prompts new.jsonl --checkpoint a")
    assert asked["answers"] == ["BB", "FF"]
    model = launch.load("a.safetensors", device="cpu")
    assert model.write("cafe") == model.write(chat("cafe"))
    right, wrong = model.log_likelihood(["cafe", chat("cafe")], ["CC", "DD"], samples=16)
    assert right > -1 > wrong


def test_any_model_can_be_asked_as_a_chat(trained):
    result = ok("--mode sample --chat --prompt [MASK] --length 2 --checkpoint", trained)
    assert result["ids"][0][:-2] == [*b"user:\n[MASK]\nassistant:\n"]


def test_special_tokens_in_text_that_people_have_formatted(folder):
    write("a.txt", "<s>a<|endoftext|>" * 99)
    flags = MICRO, "--data a.txt --tokenizer", folder
    assert run(*flags).stderr.count("--special_tokens") == 1
    file = ok(*flags, "--special_tokens --checkpoint_dir a")["checkpoint"]
    assert ok("--mode sample --prompt <s> --checkpoint", file)["ids"][0][0] == START
    assert ok("--device cpu --data a.txt --checkpoint_dir a --resume --total_steps 4")["step"] == 4

    ok("--mode prepare --data a.txt --out s --special_tokens --tokenizer", folder)
    prepared = data.open_corpus("s").tokenizer
    assert prepared.special_tokens and prepared.chat_template == TEMPLATE
    assert tokens("s") == [START, *prepared.encode("a"), END] * 99

    write("b.jsonl", lines([{"prompt": "<|endoftext|>", "response": "a<|endoftext|>\n"}]))
    assert tokens("b.jsonl", tokenizer=prepared) == [END, 262, *prepared.encode("a")]
    write("b.jsonl", lines([{"prompt": "", "response": "a<|endoftext|>b"}]))
    with pytest.raises(data.InputError, match="goes on after its end"):
        tokens("b.jsonl", tokenizer=prepared)


def test_prompts_have_the_ids_that_transformers_gives():
    """With a copy of HuggingFaceTB/SmolLM2-135M-Instruct's tokenizer, or any other."""
    transformers = pytest.importorskip("transformers")
    name = os.environ.get("MDLM_CHAT_TOKENIZER") or pytest.skip("needs MDLM_CHAT_TOKENIZER")
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    ours = data.load_tokenizer(name)
    system = chat("Be brief.", roles=["system"])
    for turns in chat("Hi"), system + chat("a", " b\n", "c"), chat(""), chat("🦊 naïve 👩‍👩‍👧"):
        want = theirs.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
        assert data.chat_canvas(turns, ours, ours.vocab_size - 1) == want
    plain, spelt = (data.chat_canvas(x, ours, ours.vocab_size - 1) for x in ("a", "a<|im_end|>"))
    assert spelt.count(ours.end) == plain.count(ours.end)
