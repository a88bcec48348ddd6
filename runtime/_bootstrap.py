"""Runs a script as `python` would, and tells the launcher the moment that it fails.

A failed process does not exit: it waits in JAX's shutdown barrier for peers that may be stuck in
a collective. This file is run by path and imports no JAX, so that scripts can configure it first.
"""

import os
import runpy
import sys


def _run(arguments: list[str]) -> None:
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, os.path.dirname(os.path.realpath(arguments[0])))
        runpy.run_path(arguments[0], run_name="__main__")


def _main() -> None:
    report, index, arguments = int(sys.argv[1]), sys.argv[2], sys.argv[3:]
    status = 0
    try:
        _run(arguments)
    except SystemExit as request:
        status = request.code if isinstance(request.code, int) else int(request.code is not None)
        if not isinstance(request.code, int | None):
            print(request.code, file=sys.stderr)
    except BaseException as error:
        status = 130 if isinstance(error, KeyboardInterrupt) else 1
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename in (__file__, "<frozen runpy>"):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
    if status % 256:
        os.write(report, f"{index} {status % 256}\n".encode())
    sys.exit(status)


if __name__ == "__main__":
    _main()
