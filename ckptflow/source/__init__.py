"""From a path to logical tensors: find the files, read their headers, settle the facts, rename."""
