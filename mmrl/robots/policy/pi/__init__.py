"""π0 and π0.5, as transformers, LeRobot and openpi save them."""
