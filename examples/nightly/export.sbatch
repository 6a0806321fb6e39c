#!/bin/bash
#SBATCH --job-name=export
#SBATCH --cpus-per-task=4
#SBATCH --mem=2G
#SBATCH --time=04:00:00
#SBATCH --dependency=singleton
# Exports the new steps of a run, each night at 03:00. Submit it once, from the folder that the
# batch's paths start at. Raise --mem if the hook evaluates here. `scancel --name export` ends it.
set -euo pipefail

# First, so that a failure or the time limit does not end the series. The next run resumes.
sbatch --begin=03:00 examples/nightly/export.sbatch

ckptflow batch examples/nightly/nightly.yaml history=false
