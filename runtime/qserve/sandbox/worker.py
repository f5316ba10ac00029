"""The sandboxed program. It reads a line of JSON to prepare with, and then answers each further line with one."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import json
import signal
import sys
import threading

MAX_SECONDS = 2
MAX_MEMORY = 1 << 30
STACK = 1 << 20  # less than any of the parent's threads has, so what fits here fits there


def _serve(job: str) -> None:
    run = importlib.import_module(f"qserve.sandbox.{job}").prepare(json.loads(sys.stdin.readline()))
    for line in sys.stdin:
        faulthandler.dump_traceback_later(MAX_SECONDS, exit=True)  # a watchdog that does not need the GIL
        try:
            answer = {"text": run(*json.loads(line))}
        except MemoryError:
            answer = {"error": "it needs too much memory"}
        except Exception as error:  # whatever an untrusted program does wrong is its own failure
            answer = {"error": str(error)[:500]}
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), flush=True)


def main(job: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, whose end closes our input
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(ValueError):  # macOS refuses this limit
            resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY, MAX_MEMORY))
    threading.stack_size(STACK)
    thread = threading.Thread(target=_serve, args=(job,))
    thread.start()
    thread.join()


if __name__ == "__main__":
    main(sys.argv[1])
