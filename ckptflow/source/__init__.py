"""From a path to logical tensors: find the files, read the headers, merge settings, and rename."""
