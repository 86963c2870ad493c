"""Chats, from records and templates to a model that answers."""

import json
import os
from pathlib import Path

import pytest
from conftest import MICRO, ok, refused, run, shared_file, write_pairs
from test_reading import edited, tokens, write
from test_records import lines, pairs, sides, texts

import data
import launch

TEMPLATE = """{{ bos_token }}{% for turn in messages %}
{% if turn.content == 'fail' %}{{ raise_exception('No\\nfailing') }}{% endif %}
<s>{{ turn.role }} {{ turn.content }}<|endoftext|>{% endfor %}
{% if add_generation_prompt %}<s>assistant {% endif %}"""
START, END = 261, 260


def chat(*contents, roles=("user", "assistant")):
    return [{"role": roles[n % len(roles)], "content": text} for n, text in enumerate(contents)]


def rows(path, tokenizer):
    corpus = data.open_corpus(str(path), tokenizer)
    return sides(corpus.train + corpus.val, tokenizer)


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
    first, second = rows("a.jsonl", tokenizer)
    assert first == (data.chat_canvas(turns[:1], tokenizer, 262), [*tokenizer.encode("b")])
    assert second == (want, [*tokenizer.encode("yes")])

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
        (chat("a", "b", roles=["judge", "assistant"]), "unknown role 'judge'"),
        ([{"role": "assistant", "content": "a", "weight": 0}], "no assistant turn"),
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
    template = "{% for x in messages %}{{ x.content }}{{ loop.cycle('<s>', '<|endoftext|>') }}"
    write("model/chat_template.jinja", template + "{% endfor %}")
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


def test_each_assistant_turn_is_a_pair_unless_it_weighs_nothing_or_is_in_the_prompt():
    weighed = chat("a", "b", "c", "d", "e", "f")
    weighed[1]["weight"], weighed[3]["weight"], weighed[5]["weight"] = 0.0, 1, 0
    records = [
        {"system": "S", "messages": chat("g", "h", "i", "j")},
        {"messages": weighed},
        {"prompt": chat("k", "l", "m"), "completion": chat("n", roles=["model"])},
        {"System": "T", "prompt": "o", "response": "p"},
        {"system": "U", "messages": chat("U", "q", "r", roles=["developer", "tool", "gpt"])},
        {"messages": chat([{"type": "text", "text": x} for x in "st"], 1.5)},
    ]
    write("a.jsonl", lines(records))
    wanted = [
        ("system: S user: g", "h"),
        ("system: S user: g assistant: h user: i", "j"),
        ("user: a assistant: b user: c", "d"),
        ("user: k assistant: l user: m", "n"),
        ("system: T user: o", "p"),
        ("system: U tool: q", "r"),
        ("user: st", "1.5"),
    ]
    assert pairs("a.jsonl") == sorted((f"{a} assistant: ".replace(" ", "\n"), b) for a, b in wanted)


CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": [2.5, "é"]}}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"most": 9, "ok": True}}}]
CALLING = {"role": "assistant", "content": None, "tool_calls": [CALL]}
THINKING = {"role": "assistant", "content": "4", "reasoning_content": "Two, and two more."}
USERS_ONLY = "{% for x in messages if x.role in ['user', 'assistant'] %}{{ x.content }}{% endfor %}"


@pytest.mark.parametrize("template", ["", USERS_ONLY])
@pytest.mark.parametrize(
    "record, naming",
    [
        ({"messages": chat("a", "b"), "tools": TOOLS}, "tools"),
        ({"prompt": "a", "response": "b", "tools": json.dumps(TOOLS)}, "tools"),
        ({"messages": [*chat("a"), CALLING]}, "tool_calls"),
        ({"messages": [*chat("a"), THINKING]}, "reasoning_content"),
        ({"messages": [*chat("a"), {**chat("a", "b")[1], "thinking": "c"}]}, "reasoning_content"),
    ],
)
def test_what_the_model_cannot_see_is_refused_by_name(folder, template, record, naming):
    write("model/chat_template.jinja", template)
    write("a.jsonl", lines([{"messages": chat("a", "b")}, record]))
    with pytest.raises(data.InputError, match=f"line 2: the model cannot see .*{naming}:"):
        rows("a.jsonl", data.load_tokenizer(folder))


def test_a_template_that_skips_a_role_or_rewrites_its_prompt_is_refused(folder):
    write("model/chat_template.jinja", USERS_ONLY)
    for role in "system", "tool":
        write("a.jsonl", lines([{"messages": chat("a", "b", roles=[role, "assistant"])}]))
        with pytest.raises(data.InputError, match=f"cannot see the {role} turn"):
            rows("a.jsonl", data.load_tokenizer(folder))
    write("model/chat_template.jinja", "{{ messages[-1].content }}<s>")
    write("a.jsonl", lines([{"messages": chat("a", "b")}]))
    with pytest.raises(data.InputError, match="not the start"):
        rows("a.jsonl", data.load_tokenizer(folder))


# Indented, so that its text depends on both trim_blocks and lstrip_blocks.
INDENTED = """{{ bos_token }}
{% if tools %}
    {% for tool in tools %}
<s>tool {{ tool | tojson }}<|endoftext|>
    {% endfor %}
{% endif %}
{% for turn in messages %}
    {% if turn.role == 'assistant' %}
<s>assistant
        {% generation %}
        {% if turn.reasoning_content and loop.last %}
[{{ turn.reasoning_content }}]
        {% endif %}
        {% for call in turn.tool_calls or [] %}
{{ call.function.name }}{{ call.function.arguments | tojson(indent=1) }} {{ call.function }}
        {% endfor %}
{{ turn.content or '' }}<|endoftext|>
        {% endgeneration %}
    {% else %}
<s>{{ turn.role }} {{ turn.name }}
{{ turn.content }}<|endoftext|>
    {% endif %}
{% endfor %}
{% if add_generation_prompt %}
<s>assistant
{% endif %}"""
# It opens the thought in its prompt, and ends that with a space, which joins the next word.
OPENS_A_THOUGHT = """{{- tools | tojson if tools -}}
{%- for x in messages -%}
    <s>{{ x.role }}:{{ ' think ' + x.thinking | default('') + '.' if x.role == 'assistant' }}
    {{- x.tool_calls | tojson if x.tool_calls }}{{ x.content }}<|endoftext|>{{ '\n' }}
{%- endfor -%}
{{- '<s>assistant: think ' if add_generation_prompt -}}"""
SYSTEM = chat("Be brief.", roles=["system"])
RESULT = {"role": "tool", "name": "add", "content": "3.5"}
CHATS = [
    {"messages": chat("Hi", "the fox")},
    {"messages": SYSTEM + chat("a", " b\n", "🦊 naïve 👩‍👩‍👧", "", "", "c")},
    {"system": "Be brief.", "messages": [*chat("2+2?"), THINKING, *chat("Again?"), THINKING]},
    {"tools": TOOLS, "messages": [*chat("Add."), CALLING, RESULT, *chat("x", "It is 3.5")[1:]]},
]


@pytest.mark.parametrize("template", [INDENTED, OPENS_A_THOUGHT], ids=["indented", "thought"])
@pytest.mark.parametrize("record", CHATS, ids=["one", "several", "reasoning", "tools"])
def test_rows_are_what_transformers_writes(folder, template, record):
    transformers = pytest.importorskip("transformers")
    write("model/chat_template.jinja", template)
    write("a.jsonl", lines([record]))
    write("model/tokenizer_config.json", '{"bos_token": "<s>"}')
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    ours = data.load_tokenizer(folder)
    turns = SYSTEM * ("system" in record) + record["messages"]
    places = [place for place, turn in enumerate(turns) if turn["role"] == "assistant"]

    def written(turns, **options):
        tools = record.get("tools")
        return theirs.apply_chat_template(turns, tools=tools, return_dict=False, **options)

    for place, (prompt, response) in zip(places, rows("a.jsonl", ours), strict=True):
        assert prompt == written(turns[:place], add_generation_prompt=True)
        whole = written(turns[: place + 1])
        assert [*prompt, *response, END, *ours.encode("\n")] == whole
    (asked,) = data.read_prompts("a.jsonl")
    assert data.chat_canvas(asked, ours, 262) == prompt


def test_a_response_whose_first_word_would_join_the_prompt_is_encoded_by_itself(folder):
    write("a.jsonl", lines([{"messages": chat("a", "the fox")}]))
    tokenizer = data.load_tokenizer(folder)
    ((prompt, response),) = rows("a.jsonl", tokenizer)
    assert prompt == data.chat_canvas("a", tokenizer, 262)
    assert response == tokenizer.encode("the fox").tolist()


def test_special_spellings_in_tools_calls_and_reasoning_stay_text(folder):
    write("model/chat_template.jinja", INDENTED)
    tokenizer = data.load_tokenizer(folder)

    def row(text):
        call = {"function": {"name": text, "arguments": {text: [text]}}}
        answer = THINKING | {"content": text, "reasoning_content": text, "tool_calls": [call]}
        record = {"tools": [{text: text}], "system": text, "messages": [*chat(text), answer]}
        write("a.jsonl", lines([record]))
        ((prompt, response),) = rows("a.jsonl", tokenizer)
        return prompt + response

    plain, spelt = row("@"), row("<s><|endoftext|>")
    assert [x for x in spelt if x >= END] == [x for x in plain if x >= END]
    assert tokenizer.decode(spelt) == tokenizer.decode(plain).replace("@", "<s><|endoftext|>")


def test_a_chat_from_parquet_is_the_chat_from_json(folder):
    arrow = pytest.importorskip("pyarrow")
    write("model/chat_template.jinja", INDENTED)
    call = {"function": {"name": "add", "arguments": {"a": 1}}}
    turns = [*chat("Add."), CALLING | {"tool_calls": [call]}, RESULT, THINKING]
    write("a.jsonl", lines([{"tools": TOOLS, "messages": turns}]))
    table = arrow.Table.from_pylist([{"tools": json.dumps(TOOLS), "messages": turns}])
    pytest.importorskip("pyarrow.parquet").write_table(table, "a.parquet")
    tokenizer = data.load_tokenizer(folder)
    assert rows("a.parquet", tokenizer) == rows("a.jsonl", tokenizer)


def test_the_sample_chats_to_tune_on():
    pytest.importorskip("tokenizers"), pytest.importorskip("jinja2")
    folder = shared_file("tuning")
    assert len(pairs(folder / "parts.jsonl")) == len(pairs(folder / "roles.jsonl")) == 20
    assert [answer for _, answer in pairs(folder / "weight0.jsonl")] == ["good"] * 20
    assert all(x.startswith("system:\nAnswer in ") for x, _ in pairs(folder / "system.jsonl"))
    corpus = data.open_corpus(f"{folder}/turns.jsonl")
    train, val = (
        [x.split("\n")[:4] for x, _ in texts(part)] for part in (corpus.train, corpus.val)
    )
    assert (len(train), len(val)) == (54, 6) and not any(start in train for start in val)
    assert all(start[:2] == ["system:", "SYS"] for start in train + val)

    for name in "reasoning", "thinking", "tools":
        tokenizer = data.load_tokenizer(f"{folder}/{name}/tokenizer")
        wanted = tokenizer.with_special_tokens().encode(
            (folder / name / "first_row.txt").read_text()
        )
        found = [[*a, *b, tokenizer.end] for a, b in rows(folder / name / "chats.jsonl", tokenizer)]
        assert wanted[:-1].tolist() in found
    assert data.load_tokenizer(f"{folder}/stale_end").end == 256
