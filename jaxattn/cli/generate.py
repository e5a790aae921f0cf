"""`jaxattn generate`."""

import gc
from typing import Annotated, Any

import typer

import jaxattn
from jaxattn.cli.arguments import AsJson, Dtype, Step, StoredModel, show_json
from jaxattn.cli.plugins import Plugins
from jaxattn.runtime import terminal


def generate(
    model: StoredModel,
    prompts: Annotated[list[str], typer.Option("--prompt", help="Text to continue. Repeat it for a batch.")],
    chat: Annotated[
        bool, typer.Option("--chat", help="Ask each prompt as a user's message, in the model's chat template.")
    ] = False,
    max_tokens: Annotated[int, typer.Option(help="The most to add to each prompt.")] = 128,
    temperature: Annotated[
        float | None, typer.Option(help="0 is greedy.", show_default="0, or 1 with --top-k or --top-p")
    ] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample from this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample from the fewest that have this probability.")] = None,
    repetition_penalty: Annotated[
        float | None,
        typer.Option(help="Above 1, a token that has occurred is less likely.", show_default="the model's"),
    ] = None,
    seed: Annotated[int, typer.Option(help="The same seed gives the same text.")] = 0,
    stop: Annotated[list[str] | None, typer.Option(help="End before this text. Repeat it for several.")] = None,
    dtype: Dtype = None,
    step: Step = None,
    as_json: AsJson = False,
    plugin: Plugins = None,
) -> None:
    """Continue some text. The first prompt's continuation appears as it is made, and the others after it."""
    # Much of this command's time goes on importing and tracing, whose objects stay, so it seldom looks for garbage.
    gc.set_threshold(100_000)
    from jaxattn.model.generation import Sampling

    def show(text: str) -> None:
        if not as_json:
            print(text, end="", flush=True)

    sampling = Sampling.given(
        temperature=temperature, top_k=top_k, top_p=top_p, repetition_penalty=repetition_penalty, seed=seed
    )
    loaded = jaxattn.load(model, step=step, dtype=dtype)
    encoded = [loaded.tokenizer.encode_prompt(_as_message(prompt) if chat else prompt) for prompt in prompts]
    steps = loaded.stream(encoded, max_tokens, sampling, stop or ())
    results: list[dict[str, Any]] = [{"prompt": prompt, "text": "", "tokens": []} for prompt in prompts]
    after_prompt = "\n\n" if chat else ""
    show(prompts[0] + after_prompt)
    for pieces in steps:
        _, first_prompts_text = pieces[0]
        show(first_prompts_text)
        for result, (token, text) in zip(results, pieces, strict=True):
            result["text"] += text
            if token is not None:
                result["tokens"].append(token)
    for result in results[1:]:
        show(f"\n\n---\n\n{result['prompt']}{after_prompt}{result['text']}")
    show("\n")
    has_ended_at_once = max_tokens > 0 and any(not result["text"] for result in results)
    if has_ended_at_once and not chat and loaded.tokenizer.chat_template:
        terminal.tell("The model added nothing. It has a chat template, so to ask it a question, add --chat.")
    if as_json:
        show_json(results)


def _as_message(prompt: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}]
