"""Runs ExecuTorch's C++ text runner on each folder given, and leaves its outcome there.

The runner aborts on some bad input, so each case has a forked process.
"""

import os
import sys
from pathlib import Path

from edgemake.runtime.native import runtime


def attempt(folder):
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    try:
        (folder / "stage").write_text("load")
        runner = TextLLMRunner(str(folder / "model.pte"), str(next(folder.glob("tokenizer.*"))))
        (folder / "stage").write_text("generate")
        runner.generate("The quick brown fox", GenerationConfig(max_new_tokens=2, echo=False))
        (folder / "stage").write_text("done")
    except RuntimeError as error:
        os.write(log, f"raised: {error}".encode())


if __name__ == "__main__":
    runtime()
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    for name in sys.argv[1:]:
        if os.fork() == 0:
            try:
                attempt(Path(name))
            finally:
                os._exit(0)
        os.wait()
