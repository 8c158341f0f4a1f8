"""The programs that work on an image's files, inside the user namespace in which those have their owners."""
