"""SmolVLA (Shukor et al. 2025), as LeRobot saves it, or made new from a SmolVLM2."""
