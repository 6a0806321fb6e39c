"""What every other package uses: errors, limits, units and threads."""
