"""VPT and BASALT: segments, their frames, and the inputs that become actions."""
