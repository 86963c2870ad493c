"""A model class for EleutherAI's lm-evaluation-harness: `pip install lm_eval`, with no torch.

    python examples/harness.py --model flat-mdlm --model_args checkpoint=runs/a --tasks arc_easy

All flags are the harness's. `samples=N` among the model's arguments sets the masks that are drawn
for each likelihood, and the others are those of `mdlm.Sampling`, such as `order=margin,span=32`.
"""

import json
import sys
import warnings
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from tqdm import tqdm

# transformers imports a package named `kernels`, so our files must not be on the path.
CLONE = Path(__file__).resolve().parents[1]
if (CLONE / "mdlm.py").exists():
    sys.modules.setdefault("flat_mdlm", ModuleType("flat_mdlm")).__path__ = [str(CLONE)]
if TYPE_CHECKING:
    import data, launch, mdlm
else:
    from flat_mdlm import data, launch, mdlm

CHAT = "\0chat"  # the harness wants a chat as one string, so its turns travel as JSON after this


@register_model("flat-mdlm")
class FlatMDLM(LM):
    def __init__(
        self, checkpoint: str, samples: int = 128, device: str | None = None, **how: Any
    ) -> None:
        super().__init__()
        # The harness asks for cuda:0 by default, even where there is no GPU.
        self.model = launch.load(str(checkpoint), device="cpu" if device == "cpu" else None)
        if self.model.tokenizer is None:
            raise ValueError(f"{checkpoint} needs --mode export first, with its --tokenizer")
        self.tokenizer = self.model.tokenizer
        self.config = self.model.config
        self.name = str(checkpoint)
        self.samples = samples
        size = how.pop("batch_size", None)
        self.batch_size = int(size) if str(size).isdecimal() else 64
        how.pop("max_batch_size", None)
        how.pop("trust_remote_code", None)  # a checkpoint brings no code
        self.how = {"temperature": 0, "order": "confidence"} | how

    # ---- From the harness's strings to ids -------------------------------------------------------

    @property
    def tokenizer_name(self) -> str:
        return self.name.replace("/", "__")

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self.tokenizer.stored().get("chat_template") if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict], add_generation_prompt: bool = True
    ) -> str:
        if add_generation_prompt:
            return CHAT + json.dumps(chat_history)
        *turns, begun = chat_history  # the assistant's answer has its first words
        return CHAT + json.dumps(turns) + begun["content"]

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text).tolist()

    def context_ids(self, context: str) -> list[int]:
        if context.startswith(CHAT):
            turns, end = json.JSONDecoder().raw_decode(context, len(CHAT))
            return self.model.prompt_ids(turns) + self.encode(context[end:])
        return self.model.prompt_ids(context) or [self.tokenizer.end]  # a document follows an end

    def fit(self, context: list[int], room: int) -> list[int]:
        """As much of the context's end as leaves `room` in a row."""
        excess = len(context) + room - self.config.seq_len
        if excess > 0 and context:
            warnings.warn("a context is too long for a row, and loses its start", stacklevel=1)
        return context[max(excess, 0) :]

    def split(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """Both sides' ids, as training would have had them."""
        prompt = self.context_ids(context)
        answer = self.encode(continuation)
        if self.model.pairs:  # ends fill the row, or in a block model the block
            prompt = self.fit(prompt, len(answer) + 1)
            size = self.config.block_size or self.config.seq_len
            ends = size - (len(prompt) + len(answer)) % size
            return prompt, answer + [self.tokenizer.end] * ends
        if context and not context.startswith(CHAT):  # a token may span the join: it is scored
            whole = self.encode(context + continuation)
            prompt = self.encode(context.rstrip())
            while prompt != whole[: len(prompt)]:
                prompt.pop()
            answer = whole[len(prompt) :]
            prompt = prompt or self.context_ids("")
        return self.fit(prompt, len(answer)), answer

    # ---- The three kinds of request --------------------------------------------------------------

    def fill(self, canvases: list[list[int]], **how: object) -> list[np.ndarray]:
        return self.model.fill(canvases, batch_size=self.batch_size, **self.how | how)

    def score(self, sides: list[tuple[list[int], list[int]]]) -> list[float]:
        """The lower bound on log p(text | context), for each (context, text). A long text goes
        half a row at a time."""
        L = self.config.seq_len
        owners = []
        rows = []
        given = []
        for number, (context, text) in enumerate(sides):
            size = L if len(text) < L else L // 2
            for start in range(0, len(text), size):
                piece = text[start : start + size]
                row = (context + text[: start + size])[-L:]
                owners.append(number)
                rows.append(row)
                given.append(np.arange(len(row)) < len(row) - len(piece))

        totals = np.zeros(len(sides))
        for start in tqdm(range(0, len(rows), 256), delay=1):
            part = slice(start, start + 256)
            bounds = mdlm.log_likelihood(
                self.model.weights, self.config, rows[part], given[part], samples=self.samples
            )
            np.add.at(totals, owners[part], bounds)
        return totals.tolist()

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        """Also whether greedy decoding writes that continuation."""
        sides = [self.split(*request.args) for request in requests]
        canvases = [prompt + [self.config.mask_id] * len(answer) for prompt, answer in sides]
        greedy = self.fill(canvases, temperature=0, best_of=1)
        return [
            (bound, ids.tolist() == prompt + answer)
            for (prompt, answer), bound, ids in zip(sides, self.score(sides), greedy, strict=True)
        ]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        return self.score([([self.tokenizer.end], self.encode(x.args[0])) for x in requests])

    def generate_until(self, requests: list[Instance]) -> list[str]:
        """Requests with equal options go together. Each has noise of its own, so repeats differ."""
        groups: dict[str, list[int]] = {}
        for number, request in enumerate(requests):
            groups.setdefault(repr(request.args[1]), []).append(number)
        answers: dict[int, str] = {}
        for numbers in groups.values():
            contexts = [requests[number].args[0] for number in numbers]
            options = normalize_gen_kwargs(requests[numbers[0]].args[1])
            answers |= zip(numbers, self.generate(contexts, options), strict=True)
        return [answers[number] for number in range(len(requests))]

    def generate(self, contexts: list[str], options: dict[str, Any]) -> list[str]:
        L = self.config.seq_len
        mask = self.config.mask_id
        length = 1 if self.model.pairs else options["max_gen_toks"]
        prompts = [self.fit(self.context_ids(x), min(length, L // 2)) for x in contexts]
        canvases = [x + [mask] * (L - len(x) if self.model.pairs else length) for x in prompts]

        how = {}
        if options["do_sample"]:
            how = {"temperature": options.get("temperature", 1.0)}
            how |= {name: options[name] for name in ("top_k", "top_p") if options.get(name, 0) > 0}
        answers = []
        for prompt, ids in zip(prompts, self.fill(canvases, **how), strict=True):
            # Decoded by itself, an answer might lose its first space.
            asked = self.tokenizer.decode(prompt)
            text = data.to_text(ids, self.tokenizer, mask, len(prompt)).removeprefix(asked)
            for stop in filter(None, options["until"]):
                text = text.partition(stop)[0]
            answers.append(text)
        return answers


if __name__ == "__main__":
    import_module("lm_eval.__main__").cli_evaluate()
