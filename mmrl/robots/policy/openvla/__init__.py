"""OpenVLA and OpenVLA-OFT with token actions."""
