"""Local tasks of each kind for lm-evaluation-harness, and a script that stores its own Hugging Face model's answers.

uv run --extra lm-eval --with torch --with transformers --with accelerate python -m tests.harness.tasks
"""

import json
from importlib.metadata import version
from pathlib import Path

MODEL, MAX_LENGTH = "HuggingFaceTB/SmolLM2-135M", 32
EXPECTED = Path(__file__).with_name("expected.json")
LONG = " ".join(f"On day {day} the river rose by {day * 3} inches, and the ferry stayed in." for day in range(1, 5))
DOCUMENTS = [
    {"text": "The capital of France is", "choices": ["Paris", "the", "a large turnip"]},
    {"text": "One, two, three, four, ", "choices": ["five", "five, six", "café ☕"]},
    {"text": LONG + " On day 5 the", "choices": ["river rose", "ferry"]},
]
TASKS = {
    "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": 0},
    "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "text"},
    "generate_until": {
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": [".", "seven"], "max_gen_toks": 8, "do_sample": False},
    },
}


def responses(model, arguments):
    """What the model answered to each request of each task."""
    import datasets
    import lm_eval

    shared = {"custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(DOCUMENTS)}, "test_split": "test"}
    tasks = [shared | {"task": kind, "output_type": kind, "doc_to_text": "text"} | own for kind, own in TASKS.items()]
    arguments = {"pretrained": MODEL, "max_length": MAX_LENGTH} | arguments
    results = lm_eval.simple_evaluate(model, arguments, tasks, batch_size=2, device="cpu", bootstrap_iters=0)
    return {kind: [each for sample in results["samples"][kind] for each in sample["filtered_resps"]] for kind in TASKS}


if __name__ == "__main__":
    versions = {name: version(name) for name in ("lm_eval", "transformers", "torch")}
    EXPECTED.write_text(json.dumps(versions | responses("hf", {"dtype": "float32"})) + "\n")
