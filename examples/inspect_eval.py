"""An Inspect eval whose samples run in sandboxes. Its model is scripted, so it needs no key.

With a real model: inspect eval examples/inspect_eval.py --model PROVIDER/NAME
"""

import tempfile

from inspect_ai import Task, eval, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import CORRECT, INCORRECT, Score, accuracy, scorer
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import sandbox


@scorer(metrics=[accuracy()])
def answer_file():
    async def score(state, target) -> Score:
        answer = (await sandbox().read_file("answer.txt")).strip()
        return Score(value=CORRECT if answer == target.text else INCORRECT, answer=answer)

    return score


@task
def count_lines() -> Task:
    sample = Sample(
        input="Count the lines of words.txt, and write the number to answer.txt.",
        files={"words.txt": "one\ntwo\nthree\n"},
        target="3",
    )
    return Task(
        dataset=[sample],
        solver=[use_tools(bash(timeout=30)), generate()],
        scorer=answer_file(),
        sandbox="workspace-sandbox",  # or, with a preset or a policy file: ("workspace-sandbox", "untrusted")
    )


if __name__ == "__main__":
    script = [
        ModelOutput.for_tool_call("mockllm", "bash", {"command": "wc -l < words.txt > answer.txt"}),
        ModelOutput.from_content("mockllm", "Done."),
    ]
    for output in script:
        output.usage = ModelUsage()  # or the mock would fetch a tokenizer to count with
    with tempfile.TemporaryDirectory() as logs:
        model = get_model("mockllm/model", custom_outputs=script)
        [log] = eval(count_lines(), model=model, log_dir=logs, display="none")
        if log.status != "success":
            raise SystemExit(log.error.message if log.error else log.status)
        print("accuracy:", log.results.scores[0].metrics["accuracy"].value)
