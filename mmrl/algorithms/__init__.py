"""The parts of which a method is made. `algorithm.py` runs the chosen ones, and `mmrl.config.algorithm` lists them."""
