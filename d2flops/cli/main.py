"""The entry point: it runs a command quietly, prints the result, and chooses the exit status."""

import argparse
import os
import shutil
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

from d2flops.cli.arguments import cluster_of, in_users_terms
from d2flops.cli.commands import Output, build_parser, file_formats, run_command
from d2flops.cli.console import quiet, streams_are_joined
from d2flops.errors import Error, ModelError, WorkerError
from d2flops.files import check_is_no_input, check_writable, write_atomically
from d2flops.parallel.distributed import World
from d2flops.parallel.launching import INTERRUPTED, launch
from d2flops.parallel.processes import seldom_collected
from d2flops.planning.failures import explain
from d2flops.progress import progress_on
from d2flops.render.document import one_line

BAD_INPUT = 2

Command = Callable[[argparse.Namespace, World], Output]


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        parser.prog += f" {arguments.command}"
        parser.error(f"this command does not take {' '.join(unknown)}")
    return execute(run_command, arguments)


def execute(command: Command, arguments: argparse.Namespace) -> int:
    """Check the output files, run the command on each rank, and return the exit status."""
    try:
        for output in file_formats(arguments):
            check_writable(output)
            given = vars(arguments)
            inputs = [*given["models"], given.get("data"), *given.get("weights", ())]
            paths = [Path(name).expanduser() for name in inputs if name]
            check_is_no_input(output, paths)
        return launch(partial(_in_one_process, command, arguments), cluster_of(arguments))
    except Error as error:
        return _fail(error, arguments)


def _in_one_process(
    command: Command, arguments: argparse.Namespace, join: Callable[[], World]
) -> int:
    # Asked now, since stdout is about to be redirected.
    on_screen = sys.stdout.isatty() and not arguments.output
    arguments.width = shutil.get_terminal_size().columns if on_screen else None
    try:
        with quiet(arguments.verbose) as messages:
            world = join()
            try:
                with progress_on(None if world.rank else messages):
                    result = command(arguments, world)
                if result.status == INTERRUPTED:  # the others may be in the middle of a pass
                    world.abort(KeyboardInterrupt())
                else:
                    world.gather(None)
            except WorkerError:
                raise
            except KeyboardInterrupt:
                world.ask_to_stop()
                raise
            except (Exception, SystemExit) as error:
                world.abort(WorkerError(f"Rank {world.rank} failed: {explain(error)}"))
                raise
        if world.rank == 0:
            _deliver(result, arguments)
        return result.status
    except KeyboardInterrupt:
        print("d2flops: interrupted before there was anything to report.", file=sys.stderr)
        return INTERRUPTED
    except (Exception, SystemExit) as error:  # the user's own exit status would pass for a verdict
        return _fail(error, arguments)


def _deliver(result: Output, arguments: argparse.Namespace) -> None:
    for path, content in result.files.items():
        write_atomically(path, content)
    if not result.files:
        encoding = sys.stdout.encoding or "utf-8"
        try:
            print(result.text.encode(encoding, "replace").decode(encoding), end="", flush=True)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # the reader has left
    is_text_on_stdout = not result.files and arguments.format in (None, "text")
    if not (is_text_on_stdout and streams_are_joined()):  # where they would show twice
        for warning in result.warnings:
            print(f"d2flops: warning: {one_line(warning)}", file=sys.stderr)


def _fail(error: BaseException, arguments: argparse.Namespace) -> int:
    if arguments.verbose:
        traceback.print_exception(error)
    message = in_users_terms(one_line(explain(error)), arguments.command)
    if not arguments.verbose and (isinstance(error, ModelError) or not isinstance(error, Error)):
        message += " --verbose shows the traceback."
    print(f"d2flops: error: {message}", file=sys.stderr)
    return BAD_INPUT


def run(program: Callable[[], int] = main) -> NoReturn:
    """Run the program as all that this process does, and exit with its status."""
    with seldom_collected():
        status = program()
    sys.exit(status)
