"""The `rorqual` command. Only the chosen subcommand is imported, so that help is quick."""

import importlib
import logging
import sys
from collections.abc import Sequence
from typing import NamedTuple

from rorqual.cli.parser import Parser, error_line
from rorqual.errors import RorqualError
from rorqual.version import __version__


class Command(NamedTuple):
    """Its module has `add_arguments(parser)` and `run(args)`, which returns the exit status."""

    module: str
    summary: str


COMMANDS = {
    "serve": Command("cli.serve", "serve a model over HTTP"),
    "batch": Command("cli.batch", "run a file of requests, in OpenAI's batch format"),
    "plan": Command(
        "cli.plan", "say whether a layout fits its GPUs, or size a fleet for some traffic"
    ),
    "doctor": Command("cli.doctor", "check the kernels on this GPU, or compile them for another"),
    "export-nextn": Command("cli.export_nextn", "write a checkpoint's MTP layer as a draft model"),
    "bench serving": Command("cli.serving", "measure a server under chat, agent or traced traffic"),
    "bench one-batch": Command("cli.one_batch", "time prefill and decode beside their floors"),
    "bench gsm8k": Command("cli.gsm8k", "measure a server's accuracy and throughput on GSM8K"),
    "bench kernels": Command(
        "bench.kernels.command", "time each kernel, or tune its tiles for this GPU"
    ),
    "bench collectives": Command("bench.collectives", "time all-reduce over this machine's GPUs"),
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    depth = 2 if words[:1] == ["bench"] else 1
    name = " ".join(words[:depth])
    if name not in COMMANDS:
        return _without_command(words[:depth])

    logging.basicConfig(format="[%(asctime)s] %(levelname)s %(message)s", datefmt="%F %T")
    try:
        command = importlib.import_module(f"rorqual.{COMMANDS[name].module}")
        summary = COMMANDS[name].summary
        parser = Parser(f"rorqual {name}", f"{summary[0].upper()}{summary[1:]}.")
        command.add_arguments(parser)
        args = parser.parse(words[depth:])
        logging.getLogger("rorqual").setLevel(getattr(args, "log_level", "info").upper())
        return command.run(args)
    except (RorqualError, OSError) as error:
        sys.stderr.write(error_line(str(error)))
        return 1
    except KeyboardInterrupt:
        return 130


def _without_command(words: list[str]) -> int:
    if words == ["--version"]:
        print(f"rorqual {__version__}")
        return 0
    if words not in ([], ["bench"]) and words[-1] not in ("-h", "--help"):
        known = ", ".join(COMMANDS)
        sys.stderr.write(error_line(f"unknown command {' '.join(words)!r}; choose from {known}"))
        return 2
    print("usage: rorqual COMMAND [flags]\n\nAn inference server for DeepSeek's models.\n")
    for name, command in COMMANDS.items():
        print(f"  {name:<19}{command.summary}")
    print("\n`rorqual COMMAND --help` lists a command's flags; `rorqual --version` the version.")
    return 0 if words[-1:] in (["-h"], ["--help"]) else 2
