"""git's own files, read as git reads them. git itself is never run on the host, since commands can write them."""
