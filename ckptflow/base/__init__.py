"""What every other part uses: errors, limits, units, threads."""
