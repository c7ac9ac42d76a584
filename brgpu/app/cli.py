"""The `brgpu` command. Its modules import nothing heavy until a command runs."""

import io
import logging
import sys

import typer

from brgpu.app import demo, detection, duplicates, reports, retrieval, serve, tag, upgrade
from brgpu.app.common import printable
from brgpu.errors import BrgpuError

_PACKAGES = {"PIL": "pillow", "skimage": "scikit-image", "yaml": "pyyaml"}  # by module

app = typer.Typer(
    help="Find a thing in a photo or video collection, and draw boxes round it.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (
    retrieval.index,
    retrieval.search,
    tag.tag,
    duplicates.duplicates,
    upgrade.upgrade,
    serve.serve,
    detection.train,
    detection.detect,
    detection.evaluate,
    reports.info,
    reports.reproduce,
    demo.demo,
):
    app.command()(command)


class _OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(record.getMessage())


def main(args: list[str] | None = None) -> None:
    """Run a command. A failure is one line on stderr and exit status 1; misuse is 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")  # a file name keeps its bytes
    log = logging.getLogger("brgpu")
    notices = logging.StreamHandler()
    notices.setFormatter(_OneLine())
    log.addHandler(notices)
    log.setLevel(logging.INFO if sys.stderr.isatty() else logging.WARNING)
    try:
        app(args, prog_name="brgpu")
    except (BrgpuError, OSError) as error:
        log.error("brgpu: %s", error)
        sys.exit(1)
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        log.error(
            "brgpu: this needs a package that is missing: pip install %s",
            _PACKAGES.get(module, module),
        )
        sys.exit(1)
    finally:
        log.removeHandler(notices)
        log.setLevel(logging.NOTSET)
