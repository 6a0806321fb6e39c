# Everything comes from the files.
name: null
