"""Check an output folder against its checksums and its manifest. No source is needed.

  python -m flows.verify outputs/llama13b/megatron_tp4

Exit status: 0 intact, 1 not as it was written, 2 trouble.
"""

from ckptflow.base.errors import CkptflowError, VerificationError, bullets
from ckptflow.base.units import count
from ckptflow.checks.published import list_added_files, verify_folder
from ckptflow.report import words
from ckptflow.storage import existing_place
from flows.cli import command, results, terminal


def verify() -> int:
    parser = command.parser("verify", __doc__, "path")
    parser.add_argument(
        "--allow-extra", action="store_true", help="tolerate added files, such as a model card"
    )
    arguments = command.parse(parser)
    if arguments.overrides:
        raise CkptflowError("verify takes one folder and no keys.")
    folder = existing_place(arguments.path, "the path")
    size = sum((folder / name).size() for name in folder.listing() if (folder / name).is_file())
    with terminal.Progress("verify", 2 * size) as tick:  # once as files, once as tensors
        manifest, problems = verify_folder(folder, tick, arguments.allow_extra)
    added = list_added_files(folder, manifest)
    error = VerificationError(f"{folder} is not as it was written.{bullets(problems)}")
    terminal.answer(
        {"path": str(folder), "intact": not problems, "problems": problems, "manifest": manifest}
        | {"extra": added, "error": results.error_document(error) if problems else None}
    )
    if problems:
        terminal.fail(error)
        return 1
    fingerprint = manifest.verification.output_fingerprint
    lines = [
        ("Model", manifest.model),
        ("Verdict", f"intact: {count(len(manifest.files), 'file')} match their checksums"),
    ]
    if fingerprint:
        lines.append(("Fingerprint", f"{fingerprint}, as recorded"))
    lines += words.name_list("Not checked", added)
    lines.append(("When written", words.verdict(manifest)))
    terminal.print_lines(lines + words.remarks([], [], [], manifest.random_weights))
    return 0


def main() -> None:
    command.run(verify, trouble=2)


if __name__ == "__main__":
    main()
