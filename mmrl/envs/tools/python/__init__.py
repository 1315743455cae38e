"""The tool `python`, and the sandbox in which it runs what a model wrote."""
