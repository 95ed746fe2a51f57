"""One HTML page about one or more runs, made from their folders."""
