"""The command line, with one module per command. Each parses its arguments, calls the library and prints.

`main` imports every command's module, so those modules import the library inside their functions. That keeps
`--help` fast. A command's docstring is its help text.
"""
