"""List the unfinished work under a folder that no run is using. With --delete, remove it.

  python -m flows.clean
  python -m flows.clean s3://exports --delete

The folder is outputs/ by default. Finished outputs are never touched.
"""

from ckptflow.base.errors import BusyError, CkptflowError
from ckptflow.base.text import printable
from ckptflow.base.units import count, show_size
from ckptflow.storage import short_path, user_place
from conf.schema import OutputConfig
from flows.cli import command, terminal


def clean() -> int:
    parser = command.parser("clean", __doc__)
    parser.add_argument("--delete", action="store_true", help="remove what is listed")
    arguments = command.parse(parser)
    if len(arguments.overrides) > 1:
        raise CkptflowError("clean takes one folder and no keys.")
    path = arguments.overrides[0] if arguments.overrides else OutputConfig.root
    folder = user_place(path).resolve()
    outputs = folder.storage.unfinished_under(str(folder))
    if arguments.overrides and not outputs and not folder.is_dir():
        raise CkptflowError(f"{folder} is not a folder.")
    sizes, in_use = {}, []
    for output in outputs:
        destination = folder.storage.destination(output)
        try:
            size = destination.unfinished_bytes()
            if size is not None and arguments.delete:
                destination.discard()
        except BusyError:
            size = None
        if size is None:
            in_use.append(printable(output))
        else:
            sizes[printable(output)] = size
    label = "Deleted" if arguments.delete else "Unfinished"
    hint = "; --delete removes it" if sizes and not arguments.delete else ""
    lines = [
        (label, f"{show_size(size):>9}  for {short_path(output)}") for output, size in sizes.items()
    ]
    lines += [("In use", short_path(output)) for output in in_use]
    total = f"{show_size(sum(sizes.values()))} for {count(len(sizes), 'output')}"
    terminal.print_lines([*lines, ("Total", total + hint)])
    terminal.answer(
        {"unfinished": sizes, "in_use": in_use, "deleted": arguments.delete, "error": None}
    )
    return 0


def main() -> None:
    command.run(clean)


if __name__ == "__main__":
    main()
