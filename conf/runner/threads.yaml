kind: threads
