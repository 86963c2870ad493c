"""A model is shown only rows of a kind that training showed it, whoever makes the row."""

import copy
import json
import random
from pathlib import Path

import numpy as np
import pytest
from conftest import MICRO, metrics, ok, refused, run
from test_held_out import chat
from test_pairs import records
from test_reading import write

import data
import launch
import mdlm

SIZES = dict(dim=16, heads=2, head_dim=8, mlp_dim=24, seq_len=24, device="cpu")
FORMS = {
    "marked by the user": lambda word: {"prompt": word + "=", "response": word.upper()},
    "marked by us": lambda word: {"prompt": word, "response": word.upper()},
    "responses alone": lambda word: {"prompt": "", "response": word},
    "chats": lambda word: chat(word, word.upper()),
}


def words(count, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices("abcdef", k=rng.randint(1, 4))) for _ in range(count)]


def untrained(seed=0, **changes):
    model = launch.new_model(**SIZES | changes)
    model.weights = mdlm.init_weights(model.config, seed, randomise=True)
    return model


@pytest.mark.parametrize("seed", range(12))
def test_with_any_length_a_model_of_pairs_gives_the_start_of_its_answer(seed):
    rng = random.Random(seed)
    model = untrained(seed, **rng.choice([{}, {"block_size": 4}, {"diff_blocks_num": 2}]))
    model.pairs = True
    model.marks_prompts = rng.random() < 0.5
    how = {"seed": seed, "order": rng.choice(list(mdlm.ORDERS)), "allowed": "abcdefghijklmnop"}
    prompts = words(4, seed)
    whole = model.write(prompts, **how)
    for length in 1, rng.randint(2, 18), 60:
        for want, got in zip(whole, model.write(prompts, length=length, **how), strict=True):
            assert got.ids[:24] == want.ids
            if not model.config.block_size or length < 60:
                assert got.answer == want.answer[:length] and got.ids == want.ids


def test_a_prompt_that_leaves_no_room_is_refused_but_blocks_go_on():
    plain, blocks = untrained(), untrained(block_size=4)
    plain.pairs = blocks.pairs = True
    for length in None, 5:
        with pytest.raises(ValueError, match="no room"):
            plain.write("x" * 24, length=length)
    assert len(blocks.write("x" * 24, length=5)[0].ids) == 29


def test_a_length_of_0_stops_at_the_prompts_last_token():
    model = untrained()
    model.pairs = True
    (sample,) = model.write("C[MASK*4]N", length=0, allowed="ab", end_bias=-99)
    assert len(sample.text) == 6 and len(sample.ids) == 24 and sample.text[::5] == "CN"


@pytest.mark.parametrize("form", FORMS)
def test_training_evaluation_writing_scoring_and_the_harness_have_one_row(
    form, harness, monkeypatch
):
    records("a.jsonl", map(FORMS[form], words(200)))
    folder = ok(MICRO, "--data a.jsonl --seq_len 32")["checkpoint"]
    model = launch.load(folder, device="cpu")
    assert model.marks_prompts == (form in ("marked by us", "responses alone"))
    canvases = []
    real = mdlm.Sampler.complete
    monkeypatch.setattr(
        mdlm.Sampler, "complete", lambda s, x, *a, **k: canvases.extend(x) or real(s, x, *a, **k)
    )
    scored = []
    monkeypatch.setattr(mdlm, "log_likelihood", lambda w, c, x, *a, **k: scored.extend(x) or [0])

    for word in words(5, seed=1):
        record = FORMS["marked by us" if form == "chats" else form](word)  # a chat model's too
        records("test.jsonl", [record])
        corpus = data.open_corpus("test.jsonl", scoring=True, learnt={"chat": model.chat})
        pairs = data.Pairs(corpus.val, model.tokenizer, 32, marked=model.marks_prompts)
        (row,), (given,) = pairs.take([0])
        assert model.prompt_ids(record["prompt"]) == row[given].tolist()
        model.write(record["prompt"], steps=1)
        assert list(canvases.pop()) == pairs.questions([0], 257)[0].tolist()
        model.log_likelihood(record["prompt"], record["response"])
        assert list(scored.pop()) == row.tolist()
        sides = harness(folder, device="cpu").split(record["prompt"], record["response"])
        assert sum(sides, []) == row.tolist()


def test_the_harness_puts_an_end_before_a_document(harness, trained):
    harness = harness(trained, device="cpu")
    assert harness.split("", "L") == ([256], [76])
    (score,) = harness.loglikelihood_rolling([type("Request", (), {"args": ["L"]})])
    logits = harness.model.logits([[256, 257]])[0, 1]
    assert score == pytest.approx(logits[76] - np.logaddexp.reduce(logits), abs=1e-4)


def test_a_prompt_to_a_model_of_responses_alone_is_a_responses_start():
    records("a.jsonl", [{"string": word} for word in words(99)])
    model = launch.load(ok(MICRO, "--data a.jsonl --response_field string")["checkpoint"])
    assert model.prompt_ids("") == [256] and model.write("ab")[0].ids[:3] == [256, *b"ab"]


def test_a_chat_model_is_scored_on_plain_pairs_in_its_own_format():
    records("a.jsonl", [chat(word, "ok") for word in words(300)])
    ok(MICRO, "--data a.jsonl --seq_len 32 --total_steps 150 --adamw_lr 0.02 --checkpoint_dir a")
    records("test.jsonl", [{"prompt": word + "a", "response": "ok"} for word in ("aaaa", "bbbb")])
    records("test2.jsonl", [chat(word + "a", "ok") for word in ("aaaa", "bbbb")])
    plain, chats = (ok("--mode eval --checkpoint a --data", x) for x in Path().glob("test*"))
    assert plain == chats


def test_best_of_scores_no_end_but_the_first():
    model = untrained(block_size=4)
    sampler = mdlm.Sampler(model.weights, model.config)
    sampler._refresh()
    how = mdlm.Sampling(end=256)

    def score(filled):
        batch = sampler._batch([np.array([9] + [257] * (len(filled) - 1))], [0], [0], how)
        return mdlm._pseudo_likelihoods(sampler, batch, np.array([filled]), how, mdlm.Counter())

    assert score([9, 1, 2, 256] + [256] * 12) == pytest.approx(score([9, 1, 2, 256]), abs=1e-5)


def test_a_printed_pair_shows_where_its_answer_begins_and_evaluation_knows_its_fields():
    write("a.csv", "typed,iso\n" + "".join(f"{n}/1,01-{n:02}\n" for n in range(1, 32)))
    flags = "--data a.csv --prompt_field typed --response_field iso --checkpoint_dir a"
    said = run(MICRO, flags).stderr
    assert "/1 -> " in said and "--prompt" in said.splitlines()[-1]
    assert run("--mode sample --checkpoint a --prompt 3/1").stdout.startswith("3/1 -> ")
    assert ok("--mode eval --checkpoint a --data a.csv")["pairs"] == 3
    write("b.csv", "in,out\n1,2\n")
    refused("--mode eval --checkpoint a --data b.csv", naming="--prompt_field --response_field")


@pytest.mark.parametrize("name", ["carry", "band0.carry", "band1.qkv"])
def test_a_tensor_that_the_model_lacks_is_refused_by_name(name):
    untrained().save("a.safetensors")
    arrays, info = data.load_checkpoint("a.safetensors")
    data.save_checkpoint("a.safetensors", arrays | {name: np.ones(3, "f")}, info)
    refused("--mode sample --checkpoint a.safetensors", naming=name)


@pytest.mark.parametrize("given", [None, 4])
def test_the_loss_is_in_nats_for_each_real_token(given):
    """A model that knows nothing pays log 257 for each."""
    model = launch.new_model(**SIZES)
    model.weights["final_gain"][:] = 0
    places = np.tile(np.arange(24), (512, 1))
    rows = np.where(places < 12, 7, 257)
    trainer = launch.Trainer(model, total_steps=1, bell=1)
    loss = trainer.step(rows, given and places < given)
    assert float(loss) == pytest.approx(np.log(257), rel=0.03) == trainer.whole_loss()


def test_a_run_logs_nats_for_each_real_token_on_any_ranks():
    for number in range(64):
        np.full(2 + number % 7, 3, "u2").tofile(f"{number}.bin")
    Path("text.txt").unlink()
    flags = "--data . --vocab_size 51 --adamw_lr 0 --muon_lr 0 --bell 1 --batch_size 512"
    one, two = (ok(MICRO, flags, f"--nproc {n} --checkpoint_dir .{n}") for n in (1, 2))
    assert metrics(".1")[0]["loss"] == pytest.approx(metrics(".2")[0]["loss"], rel=1e-5)
    assert metrics(".1")[0]["loss"] == pytest.approx(one["val_nelbo"], rel=0.1)


def test_a_path_is_expanded_before_it_is_checked(tmp_path):
    untrained().save("a.safetensors")
    flags = "--mode export --checkpoint a.safetensors --out=~/b.safetensors"
    ok(flags, env={"HOME": str(tmp_path)})
    refused(flags, naming="exists", env={"HOME": str(tmp_path)})


def test_a_model_that_has_written_can_be_copied():
    model = untrained()
    written = model.write("a", length=4)
    other = copy.deepcopy(model)
    model.weights["embedding"] *= -1
    assert other.write("a", length=4) == written


@pytest.mark.parametrize(
    "source, result",
    [
        ("{% set n = namespace(a=1) %}{% set n.a = dict(b=2).b %}{{ n.a }}", "2"),
        ("{{ dict.fromkeys('ab') }}", None),
        ("{{ namespace(_Namespace__attrs=1) }}", None),
    ],
)
def test_a_template_gets_dict_and_namespace_as_plain_functions(source, result, tokenizer_file):
    pytest.importorskip("jinja2")
    Path(tokenizer_file).rename("tokenizer.json")
    Path("tokenizer_config.json").write_text(json.dumps({"chat_template": source}))
    tokenizer = data.load_tokenizer("tokenizer.json")
    if result:
        assert tokenizer.decode(data.chat_canvas("a", tokenizer, 261)) == result
    else:
        with pytest.raises(ValueError, match="template"):
            data.chat_canvas("a", tokenizer, 261)
