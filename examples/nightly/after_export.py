"""A success hook: evaluates an export, uploads it to REPOSITORY, and moves a `latest` link."""

import json
import subprocess
import sys
from pathlib import Path

(repository,) = sys.argv[1:]
result = json.load(sys.stdin)
export = Path(result["output"])


def read_step(folder: Path) -> int:
    return json.loads((folder / "conversion.json").read_text())["source"]["iteration"]


# Results go beside the export: ckptflow never replaces a folder that has other files in it.
scores = export.parent / "scores" / export.name
evaluation = ["--model_args", f"pretrained={export}", "--tasks", "hellaswag"]
subprocess.run(["lm_eval", *evaluation, "--output_path", scores], check=True)
subprocess.run(["hf", "upload", repository, export, "--revision", export.name], check=True)

# A hook that failed is tried again later, perhaps after a newer step's.
latest, new_link = export.parent / "latest", export.parent / ".latest"
if not latest.exists() or read_step(latest) < read_step(export):
    new_link.unlink(missing_ok=True)
    new_link.symlink_to(export.name)
    new_link.replace(latest)
