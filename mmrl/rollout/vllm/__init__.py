"""Sampling with vLLM, in this process or on a server.

The engine runs the language model alone. It is given the trainer's token ids, positions and image features, so that
nothing is processed twice, and no processor but the trainer's has a say in what the policy sees.
"""
