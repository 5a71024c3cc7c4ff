"""engine.py [SETTING=VALUE...]: vLLM generates with its CUDA graphs, sleeps at both levels, and generates again."""

import sys

from figures import MODEL, report
from vllm import LLM, SamplingParams

TOKENS = 16


def generate(llm: LLM) -> None:
    answers = llm.generate(["Tell me a story. " * count for count in (1, 5, 40)], SamplingParams(max_tokens=TOKENS))
    assert [len(answer.outputs[0].token_ids) for answer in answers] == [TOKENS] * 3


def main() -> None:
    given = dict(word.split("=") for word in sys.argv[1:])
    settings = {"model": MODEL} | {key: int(value) if value.isdecimal() else value for key, value in given.items()}
    llm = LLM(**settings, enable_sleep_mode=True, worker_extension_cls="figures.EngineFigures")
    generate(llm)
    awake = llm.collective_rpc("figures")[0]
    freed = {}
    for level in 1, 2:
        llm.sleep(level)
        freed[f"freed_by_sleep_{level}"] = awake["used"] - llm.collective_rpc("figures")[0]["used"]
        llm.wake_up()
        if level == 2:
            llm.collective_rpc("reload_weights")
        generate(llm)
    report(**llm.collective_rpc("figures")[0], **freed)


if __name__ == "__main__":
    main()
