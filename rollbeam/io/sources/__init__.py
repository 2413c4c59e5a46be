"""Finding other people's files, telling their formats, and planning how to read them."""
