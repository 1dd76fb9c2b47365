"""Turns URLs into bytes.

`listing` finds the files. A read enters at `client`, and goes down through `cache`, `reading` and
`retry` to one of the `backends`. `download` and `writing` make local copies and new objects.
"""
