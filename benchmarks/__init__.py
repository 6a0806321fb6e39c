"""Side-by-side timings of whole commands. See docs/performance.md."""
