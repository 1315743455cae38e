"""The parts of which a method is made. `algorithm.py` runs the chosen ones, and `mmrl.config.algorithm` lists them.

Reading a recipe imports the parts for their options, so their modules import torch only inside functions.
"""
